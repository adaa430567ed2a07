"""An agent that lets one sampled token decide whether it solves the task."""

from appliance.agents import Message


class Coin:
    async def run(self, attempt):
        reply = await attempt.chat.reply(Message("user", "Heads or tails?"))
        if len(reply) % 2 == 0:
            await attempt.sandbox.write_text("won", "yes\n")
