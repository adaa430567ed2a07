"""Replies to clients that send their whole history each time. Only what is new to us is rendered and tokenized."""

import asyncio
import secrets
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

from appliance.gateway.arguments import too_deep
from appliance.gateway.endpoint.session import EndpointSession
from appliance.gateway.endpoint_session import EndpointConversation
from appliance.gateway.history import Key, as_shown, is_silent, key_of, lasting_places, shared_length, tidied
from appliance.gateway.messages import BadRequest, ChatMessage, Reply, Tool, ToolCall
from appliance.gateway.session import SegmentBuilder, Session, up_to_stop
from appliance.records import Ending, Message, Turn

_CHARACTERS_IN_A_TOKEN = 32
"""Far more than real text has. What is longer even so cannot fit, and is not worth tokenizing."""
_SLOW_CHARACTERS = 1000
"""More take a millisecond to tokenize, and with hundreds of episodes that would fill the event loop."""
_THREADS = 64


@dataclass(eq=False)
class _Thread:
    """One line of conversation. An episode has several if its agent has sub-agents, or rewrites its history."""

    tools: dict[str, Tool]
    """By name, since the same tools in another order are no change."""
    chain: SegmentBuilder = field(default_factory=SegmentBuilder)
    keys: list[Key] = field(default_factory=list)
    """Those of its entries, with our last reply."""
    turn_ends: list[tuple[int, int]] = field(default_factory=list)
    """The number of keys and of tokens after each reply."""
    busy: bool = False


class TokenConversation:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._threads: list[_Thread] = []

    async def reply(self, history: Sequence[ChatMessage], tools: Sequence[Tool], stop: Sequence[str] = ()) -> Reply:
        entries = tidied(history)
        if not entries or entries[-1].role == "assistant":
            raise BadRequest("The conversation must end with a message from the user or a tool.")
        places = lasting_places(entries)
        keys = [key_of(entries[place]) for place in places]
        thread, known, before = self._thread_for(keys, {tool.name: tool for tool in tools})
        new, replies = as_shown(entries, places[known - 1] + 1 if known else 0), list[Reply]()

        def finished(turn: Turn) -> None:
            replies.append(reply := self._read(turn, len(thread.chain.tokens), tools, stop))
            if reply.malformed:
                turn.finish = "malformed_call"
            if self.session.transcript:
                self.session.transcript.add(entries, reply, tools)
            thread.keys = keys if is_silent(reply.entry) else [*keys, key_of(reply.entry)]
            thread.turn_ends.append((len(thread.keys), len(thread.chain.tokens)))
            self._threads = [thread, *(each for each in self._threads if each is not thread)][:_THREADS]

        thread.busy = True
        try:
            last = list((thread.chain.tokens or before)[-1:])
            if (added := await self._tokens(last, new, () if known else tools)) is None:
                raise self.session.limit(Ending.CONTEXT_LIMIT)
            messages = [Message(each.role, each.text) for each in new]
            await self.session.turn(thread.chain, before + added, messages, stop, finished)
        finally:
            thread.busy = False
        return replies[0] if replies else Reply(ChatMessage("assistant", ""), "length")

    async def count(self, history: Sequence[ChatMessage], tools: Sequence[Tool]) -> int:
        """The tokens of this history as a first prompt. What cannot fit counts as just over the context."""
        tokens = await self._tokens([], as_shown(tidied(history), 0) or [ChatMessage("user", "")], tools)
        return self.session.budget.context + 1 if tokens is None else len(tokens)

    def length(self, text: str) -> int:
        return self.session.template.length(text)

    def _thread_for(self, keys: list[Key], tools: dict[str, Tool]) -> tuple[_Thread, int, list[int]]:
        """A thread, how many of the entries it has, and for a new one the tokens that it takes over from another."""
        source, turns, best = None, 0, (0, False, False)
        # Something must be new, or this is a retry.
        most = len(keys) - (keys[-1][0] != "assistant")
        for thread in self._threads:
            shared = min(shared_length(thread.keys, keys), most) if thread.tools == tools else 0
            if whole_turns := bisect_right(thread.turn_ends, shared, key=itemgetter(0)):
                count = thread.turn_ends[whole_turns - 1][0]
                # The very same system prompt beats a like one, and a thread that can go on beats a copy.
                if (rank := (count, thread.keys[0] == keys[0], count == len(thread.keys) and not thread.busy)) > best:
                    source, turns, best = thread, whole_turns, rank
        known, _, goes_on = best
        if source is None or goes_on:
            return source or _Thread(tools), known, []
        branch = _Thread(tools, turn_ends=source.turn_ends[:turns])
        return branch, known, source.chain.tokens[: branch.turn_ends[-1][1]].tolist()

    async def _tokens(self, last: list[int], entries: list[ChatMessage], tools: Sequence[Tool]) -> list[int] | None:
        """None if they are far too long."""
        template = self.session.template
        if any(too_deep(tool.parameters) for tool in tools):
            raise BadRequest("A tool's schema is nested too deeply.")
        size = sum(len(each.text) + len(each.reasoning) + len(repr(each.calls)) for each in entries) + len(repr(tools))
        if size > _CHARACTERS_IN_A_TOKEN * self.session.budget.context:
            return None

        def work() -> list[int]:
            return template.continuation(last[0], entries) if last else template.opening(entries, "", tools)

        return await asyncio.to_thread(work) if size > _SLOW_CHARACTERS else work()

    def _read(self, turn: Turn, tokens: int, tools: Sequence[Tool], stop: Sequence[str]) -> Reply:
        template = self.session.template
        said, stopped_at = up_to_stop(turn.reply, stop)
        whole = turn.finish == "stop"
        reasoning, text = template.reasoning_and_rest(said, whole and bool(tools))
        if reasoning and not whole:
            self.session.reasoning_cut_off = True
        calls, malformed = list[ToolCall](), False
        # A reply that was cut off may have been about to make more calls.
        if tools and whole:
            try:
                text, calls = template.tool_format.parsed(text, tools)
            except ValueError:
                malformed = True
        named = tuple(replace(call, id=f"call_{secrets.token_hex(12)}") for call in calls)
        return Reply(
            ChatMessage("assistant", text, named, reasoning),
            "calls" if calls else "stop" if whole else "length",
            prompt_tokens=tokens - len(turn.completion_ids),
            sampled_tokens=len(turn.completion_ids),
            malformed=malformed,
            stop=stopped_at,
        )


AnyConversation = TokenConversation | EndpointConversation


def conversation_in(session: Session) -> AnyConversation:
    return EndpointConversation(session) if isinstance(session, EndpointSession) else TokenConversation(session)
