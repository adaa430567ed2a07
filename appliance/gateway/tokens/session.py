"""Token-exact sessions and conversations. Only what is new in a history is rendered and tokenized."""

import asyncio
import secrets
import time
from abc import abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

from appliance.errors import EngineError
from appliance.gateway.arguments import too_deep
from appliance.gateway.clients.engine import PROMPT_MARGIN, TOTAL_MARGIN, EngineClient, Sampling
from appliance.gateway.history import Key, as_shown, is_silent, key_of, lasting_places, shared_length, tidied
from appliance.gateway.messages import BadRequest, ChatMessage, Reply, Tool, ToolCall
from appliance.gateway.session import Budget, ChatState, SegmentBuilder, Session, up_to_stop
from appliance.gateway.tokens.template import ChatTemplate
from appliance.records import Ending, Message, Turn

_CHARACTERS_IN_A_TOKEN = 32
"""Far more than real text has. What is longer even so cannot fit, and is not worth tokenizing."""
_SLOW_CHARACTERS = 1000
"""More take a millisecond to tokenize, and with hundreds of episodes that would fill the event loop."""
_THREADS = 64


_MAX_EMPTY_ABORTS = 100


class TokenSession(Session):
    """A session that works in token ids, so that what was sampled is never tokenized again."""

    def __init__(self, template: ChatTemplate, budget: Budget, on_turn: Callable[[Turn], None]) -> None:
        super().__init__(budget, on_turn)
        self.template = template

    def new_conversation(self) -> "TokenConversation":
        return TokenConversation(self)

    async def turn(
        self,
        chain: SegmentBuilder,
        given: Sequence[int],
        messages: list[Message],
        stop: Sequence[str] = (),
        finished: Callable[[Turn], None] = lambda _: None,
    ) -> Turn:
        """`finished` sees the turn before it is stored, and may change its `reply` and `finish`."""
        if self.turns_left <= 0:
            raise self.limit(Ending.TURN_LIMIT)
        self.note_prompt(messages)
        if not self._fits(len(chain.tokens) + len(given)):
            raise self.limit(Ending.CONTEXT_LIMIT)
        turn = Turn(0, 0, messages, array("i", given), time.time())
        prompt = chain.tokens + turn.prompt_ids
        self.under_way += 1
        try:
            await self._sit_out_pause()
            await self._sample(turn, prompt, Sampling(self.budget.temperature, stop, self.template.stop_ids))
            self.ending = self.failure = None
        except EngineError as error:
            self.failure = error
            self.over.set()
            raise
        finally:
            self.under_way -= 1
            # Tokens sampled before a time-out were sampled all the same.
            if turn.completion_ids:
                turn.reply = self.template.text(prompt, turn.completion_ids)
                prompt += turn.completion_ids
                chain.tokens = prompt
                finished(turn)
                self.add_turn(turn, chain)
        if turn.finish == "context":
            self.limit(Ending.CONTEXT_LIMIT)
        return turn

    @abstractmethod
    async def _sample(self, turn: Turn, prompt: "array[int]", sampling: Sampling) -> None:
        """Fill in the turn's completion, with its logprobs and weight versions, and say how it finished."""

    async def _sit_out_pause(self) -> None:
        try:
            await self.clock.going()
        except asyncio.CancelledError:
            self.abandoned = True
            raise
        self.abandoned = False

    def _fits(self, tokens: int) -> bool:
        return tokens < self.budget.context - PROMPT_MARGIN


class EngineSession(TokenSession):
    """A session that samples from an inference engine. A reply that a weight update aborts goes on afterwards."""

    def __init__(
        self,
        engine: EngineClient,
        template: ChatTemplate,
        budget: Budget,
        routing_key: str,
        on_turn: Callable[[Turn], None],
    ) -> None:
        super().__init__(template, budget, on_turn)
        self._generate = engine.for_episode(routing_key)

    async def _sample(self, turn: Turn, prompt: "array[int]", sampling: Sampling) -> None:
        room = self.budget.context - TOTAL_MARGIN - len(prompt)
        limit, empty_aborts = min(self.budget.turn_tokens, room), 0
        while not turn.finish:
            so_far = prompt + turn.completion_ids if turn.completion_ids else prompt
            part = await self._generate(so_far, limit - len(turn.completion_ids), sampling)
            turn.completion_ids.extend(part.tokens)
            turn.logprobs.extend(part.logprobs)
            turn.versions.extend([part.version] * len(part.tokens))
            if part.finish == "stop" or (part.finish == "abort" and self._has_stopped(turn, prompt, sampling)):
                turn.finish = "stop"
            elif len(turn.completion_ids) >= self.budget.turn_tokens:
                turn.finish = "turn_tokens"
            elif part.finish == "length" or not self._fits(len(prompt) + len(turn.completion_ids)):
                turn.finish = "context"
            elif not part.tokens:
                if (empty_aborts := empty_aborts + 1) > _MAX_EMPTY_ABORTS:
                    raise EngineError(f"The engine aborted one request {empty_aborts} times without a token.")
                await asyncio.sleep(0.01 * empty_aborts)

    def _has_stopped(self, turn: Turn, prompt: Sequence[int], sampling: Sampling) -> bool:
        """An abort can land on the very token that ends the reply."""
        if not turn.completion_ids or turn.completion_ids[-1] in sampling.stop_ids:
            return bool(turn.completion_ids)
        return any(each in self.template.text(prompt, turn.completion_ids) for each in sampling.stop)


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
    def __init__(self, session: TokenSession) -> None:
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

    async def continue_chat(
        self, chat: ChatState, new: Sequence[ChatMessage], prefill: str, stop: Sequence[str]
    ) -> Reply:
        def add_prefill(turn: Turn) -> None:
            turn.reply = prefill + turn.reply

        template = self.session.template
        if chat.segment.tokens:
            prompt_ids = template.continuation(chat.segment.tokens[-1], new, prefill)
        else:
            prompt_ids = template.opening(new, prefill)
        messages = [Message(message.role, message.text) for message in new]
        turn = await self.session.turn(chat.segment, prompt_ids, messages, stop, add_prefill)
        text, _ = up_to_stop(turn.reply[len(prefill) :], stop)
        return Reply(ChatMessage("assistant", text), "stop" if turn.finish == "stop" else "length")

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
