"""A plain conversation for agents that run inside the supervisor. They say only what is new."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from appliance.gateway.history import normalize
from appliance.gateway.messages import ChatMessage
from appliance.gateway.session import ChatState, Session
from appliance.records import Message


class Chat:
    """An agent's conversation with the model. docs/agents.md describes `turns_left`, `restart` and `reply`."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._conversation = session.new_conversation()
        self._lock = asyncio.Lock()
        self._state = ChatState()
        self._transcript_history: list[ChatMessage] = []

    @property
    def turns_left(self) -> int:
        return self.session.turns_left

    def restart(self) -> None:
        """Forget the conversation. What was sampled so far is still trained, as a segment of its own."""
        self._state = ChatState()
        self._transcript_history = []

    async def reply(self, *messages: Message, prefill: str = "", stop: Sequence[str] = ()) -> str:
        """Add `messages` and return what the model writes after `prefill`, up to the first `stop` string."""
        async with self._lock:
            new = [ChatMessage(message.role, message.content) for message in messages]
            reply = await self._conversation.continue_chat(self._state, new, prefill, stop)
            if self.session.transcript:
                answer = ChatMessage("assistant", _with_fence_closed(prefill + reply.message.text))
                self._transcript_history += new
                self.session.transcript.add(normalize(self._transcript_history), replace(reply, message=answer), ())
                self._transcript_history.append(answer)
            return reply.message.text


def _with_fence_closed(text: str) -> str:
    """A stop string may have cut a reply inside its code block."""
    return f"{text.rstrip()}\n```" if text.count("```") % 2 else text
