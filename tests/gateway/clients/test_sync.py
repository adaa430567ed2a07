"""A weight update needs an empty cache, and only an idle engine empties it."""

import asyncio

from appliance.records import Message
from tests.gateway.clients.chats import chat_with
from tests.support.engine import END, answer, scripted_engine

AGENTS, SLOTS, TURNS, SYNCS = 8, 4, 3, 4
FIRST, REPLY = 40_000, 10


def reply_of(agent):
    return [*range(FIRST + agent * REPLY, FIRST + (agent + 1) * REPLY), END]


class BusyEngine:
    """Samples only when told to, so that agents are always in the middle of a turn when a sync comes."""

    def __init__(self):
        self.requests = []
        self.label = 0
        self.sampled = [[] for _ in range(AGENTS)]

    async def generate(self, request):
        agent, last = int(request["headers"]["X-SMG-Routing-Key"]), request["input_ids"][-1]
        reply = reply_of(agent)
        rest = reply[reply.index(last) + 1 :] if last in reply else reply
        self.requests.append((agent, iter(rest), tokens := [], done := asyncio.Future()))
        return answer(tokens, *await done)

    def sample(self):
        for request in self.requests[:SLOTS]:
            agent, rest, tokens, done = request
            tokens.append(next(rest))
            self.sampled[agent].append((tokens[-1], self.label))
            if tokens[-1] == END:
                self.requests.remove(request)
                done.set_result(("stop", str(self.label)))

    def abort(self):
        while self.requests:
            self.requests.pop()[-1].set_result(("abort", str(self.label)))

    def flush(self):
        return not self.requests

    async def until_all_are_waiting(self):
        while len(self.requests) < AGENTS:
            await asyncio.sleep(0.005)


async def test_busy_agents_let_a_sync_flush_and_lose_no_token(template):
    async def agent(number):
        chat, turns = chat_with(engine, template, 50, key=str(number))
        for _ in range(TURNS):
            await chat.reply(Message("user", "Go on."))
        return [pair for turn in turns for pair in zip(turn.completion_ids, turn.versions, strict=True)]

    busy = BusyEngine()
    async with asyncio.timeout(120), scripted_engine(busy.generate) as (engine, _):
        agents = asyncio.gather(*map(agent, range(AGENTS)))
        await busy.until_all_are_waiting()
        busy.abort()
        await busy.until_all_are_waiting()
        assert not busy.flush(), "Without a hold, the agents come straight back."
        for step in range(1, SYNCS + 1):
            for _ in range(4):
                busy.sample()
            await busy.until_all_are_waiting()
            with engine.hold_requests():
                busy.abort()
                await asyncio.sleep(0.2)
                assert busy.flush()
                busy.label = step
                engine.now_serving(step, str(step))
            await busy.until_all_are_waiting()
        while not agents.done():
            busy.sample()
            await asyncio.sleep(0.001)
    assert await agents == busy.sampled
    assert [[token for token, _ in each] for each in busy.sampled] == [reply_of(n) * TURNS for n in range(AGENTS)]
    assert {version for each in busy.sampled for _, version in each} == set(range(SYNCS + 1))
