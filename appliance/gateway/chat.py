"""A plain conversation for agents that run inside the supervisor. They say only what is new."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from appliance.gateway.endpoint.session import EndpointSession
from appliance.gateway.endpoint_session import EndpointConversation
from appliance.gateway.history import tidied
from appliance.gateway.messages import ChatMessage, Reply
from appliance.gateway.session import SegmentBuilder, Session, up_to_stop
from appliance.records import Message, Turn


class Chat:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = asyncio.Lock()
        self._chain = SegmentBuilder()
        self._remote = EndpointConversation(session) if isinstance(session, EndpointSession) else None
        self._history: list[ChatMessage] = []
        """An endpoint is sent all of it each time."""
        self._told: list[ChatMessage] = []
        """As a transcript shows it."""

    @property
    def turns_left(self) -> int:
        return self._session.turns_left

    def restart(self) -> None:
        """Forget the conversation. What was sampled so far is still trained, as a segment of its own."""
        self._chain, self._history, self._told = SegmentBuilder(), [], []

    async def reply(self, *messages: Message, prefill: str = "", stop: Sequence[str] = ()) -> str:
        """Add `messages` and return what the model writes after `prefill`, up to the first `stop` string."""

        async with self._lock:
            entries = [ChatMessage(each.role, each.content) for each in messages]
            if self._remote:
                reply = await self._remote.continued(self._history, entries, prefill, stop)
            else:
                reply = await self._sampled(entries, list(messages), prefill, stop)
            if self._session.transcript:
                whole = replace(reply, entry=ChatMessage("assistant", _with_fence_closed(prefill + reply.entry.text)))
                self._session.transcript.add(tidied([*self._told, *entries]), whole, ())
                self._told += [*entries, whole.entry]
            return reply.entry.text

    async def _sampled(
        self, entries: list[ChatMessage], messages: list[Message], prefill: str, stop: Sequence[str]
    ) -> Reply:
        def with_prefill(turn: Turn) -> None:
            turn.reply = prefill + turn.reply

        template, chain = self._session.template, self._chain
        if chain.tokens:
            given = template.continuation(chain.tokens[-1], entries, prefill)
        else:
            given = template.opening(entries, prefill)
        turn = await self._session.turn(chain, given, messages, stop, with_prefill)
        text = up_to_stop(turn.reply[len(prefill) :], stop)[0]
        return Reply(ChatMessage("assistant", text), "stop" if turn.finish == "stop" else "length")


def _with_fence_closed(text: str) -> str:
    """A stop string may have cut a reply inside its code block."""
    return f"{text.rstrip()}\n```" if text.count("```") % 2 else text
