"""Sessions and conversations with an OpenAI-compatible server. It takes messages, so these episodes have no tokens."""

import asyncio
import secrets
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from appliance.errors import EngineError
from appliance.gateway.arguments import DECODER, too_deep, typed
from appliance.gateway.clients.openai import OpenAIClient, Overflow
from appliance.gateway.clients.openai_wire import Answer, encode_json, estimated_tokens, row_of, tool_row
from appliance.gateway.history import Key, as_shown, key_of, tidied
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply, Tool, ToolCall
from appliance.gateway.prefill import end_of_echo, request_for
from appliance.gateway.session import Budget, ChatState, SegmentBuilder, Session, up_to_stop
from appliance.gateway.tokens.tool_formats import FORMATS, TOOL_CALL_OPEN
from appliance.records import Ending, Episode, Message, Turn, Verdict

_THREADS = 64
_UNKNOWN_TOKEN = -1
_LEAST_REPLY = 16
_MOST_CHARACTERS_IN_A_TOKEN = 32


class EndpointSession(Session):
    """A session with an OpenAI-compatible server. The budget is counted in that server's own tokens."""

    def __init__(
        self,
        endpoint: OpenAIClient,
        budget: Budget,
        on_turn: Callable[[Turn], None],
        on_record: Callable[[Json], None],
        agent_timeout: float,
    ) -> None:
        super().__init__(budget, on_turn)
        self._agent_timeout = agent_timeout
        self.unanswered_seconds = 0.0
        """How long the episode has waited for requests that came to nothing."""
        self._endpoint = endpoint
        self._on_record = on_record
        self._pauses = 0

    def new_conversation(self) -> "EndpointConversation":
        return EndpointConversation(self)

    def review(self, episode: Episode, verdict: Verdict) -> Verdict:
        if episode.ending == Ending.TIME_LIMIT and self.unanswered_seconds > self._agent_timeout / 2:
            raise EngineError(
                "Most of the episode's time went on requests that the endpoint did not answer.",
                "Check the server. If it is only slow, raise agent.timeout or lower train.concurrency.",
            )
        return verdict

    async def ask(self, rows: Sequence[Json], tools: Sequence[Tool], extra_tokens: int = 0) -> tuple[Answer, str]:
        """The answer, and the turn's `finish`. `extra_tokens` are not charged to the turn."""
        if self.turns_left <= 0:
            raise self.limit(Ending.TURN_LIMIT)
        context, prompt = self.budget.context, encode_json([rows, list(map(tool_row, tools))]).decode()
        if len(prompt) > _MOST_CHARACTERS_IN_A_TOKEN * context:
            raise self.limit(Ending.CONTEXT_LIMIT)
        wanted = self.budget.turn_tokens + extra_tokens
        self.under_way += 1
        try:
            answer, limit = await self._fitted(rows, tools, min(wanted, context))
        except (EngineError, BadRequest) as error:
            self.failure = error if isinstance(error, EngineError) else EngineError(str(error))
            self.over.set()
            raise self.failure from None
        finally:
            self.under_way -= 1
        self.ending = self.failure = None
        given = answer.prompt_tokens or estimated_tokens(prompt)
        sampled = answer.sampled_tokens or estimated_tokens(answer.entry.text + repr(answer.entry.calls or "")) or 1
        if given >= context:
            raise self.limit(Ending.CONTEXT_LIMIT)
        full = given + sampled > context or (answer.cut_off and limit < wanted)
        answer = replace(answer, prompt_tokens=given, sampled_tokens=min(sampled, context))
        return answer, "context" if full else "turn_tokens" if answer.cut_off else "stop"

    def keep(self, turn: Turn, chain: SegmentBuilder, sampled_tokens: int, record: Json) -> None:
        turn.completion_ids = array("i", [_UNKNOWN_TOKEN]) * sampled_tokens
        turn.logprobs, turn.versions = array("f", [0]) * sampled_tokens, array("i", [0]) * sampled_tokens
        self.add_turn(turn, chain)
        self._on_record({"segment": turn.segment, "finish": turn.finish} | record)
        if turn.finish == "context":
            self.limit(Ending.CONTEXT_LIMIT)

    async def _fitted(self, rows: Sequence[Json], tools: Sequence[Tool], limit: int) -> tuple[Answer, int]:
        """A server refuses a prompt that fits if the longest reply would not. An engine of ours would go on."""
        while True:
            began, answered = self.clock.now(), False
            try:
                answer = await self._endpoint.complete(rows, tools, limit, self.budget.temperature, self._pause)
                answered = True
                return answer, limit
            except Overflow:
                if (limit := limit // 2) < _LEAST_REPLY:
                    raise self.limit(Ending.CONTEXT_LIMIT) from None
            finally:
                self.unanswered_seconds += 0 if answered else self.clock.now() - began

    async def _pause(self, seconds: float) -> None:
        """A busy server takes nothing from the agent's time."""
        self._pauses += 1
        self.clock.freeze()
        try:
            await asyncio.sleep(seconds)
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.clock.thaw()


@dataclass(eq=False)
class _Thread:
    tools: list[Tool]
    rows: list[Json] = field(default_factory=list)
    chain: SegmentBuilder = field(default_factory=SegmentBuilder)


class EndpointConversation:
    """Stop strings are applied here. Servers allow few or none, and would apply them to the reasoning too."""

    def __init__(self, session: EndpointSession) -> None:
        self.session = session
        self._threads: list[_Thread] = []
        self._own_rows: dict[Key, Json] = {}
        self._own_ids: dict[str, str] = {}
        """The server's id for each of ours. Its own may repeat from turn to turn."""

    async def reply(self, history: Sequence[ChatMessage], tools: Sequence[Tool], stop: Sequence[str] = ()) -> Reply:
        reply, _ = await self._turn(history, tools, stop, "")
        if self.session.transcript:
            self.session.transcript.add(tidied(history), reply, tools)
        return reply

    async def continue_chat(
        self, chat: ChatState, new: Sequence[ChatMessage], prefill: str, stop: Sequence[str]
    ) -> Reply:
        entries, request = list(new), request_for(prefill)
        if prefill and entries and entries[-1].role == "user":
            entries[-1] = ChatMessage("user", f"{entries[-1].text}\n\n{request}")
        elif prefill or not entries:
            entries.append(ChatMessage("user", request if prefill else "Go on."))
        reply, start = await self._turn([*chat.history, *entries], (), stop, prefill)
        chat.history += [*entries, reply.entry]
        return replace(reply, entry=ChatMessage("assistant", reply.entry.text[start:]))

    async def count(self, history: Sequence[ChatMessage], tools: Sequence[Tool]) -> int:
        return self.length(encode_json([*map(row_of, history), *map(tool_row, tools)]).decode())

    def length(self, text: str) -> int:
        return estimated_tokens(text)

    async def _turn(
        self, history: Sequence[ChatMessage], tools: Sequence[Tool], stop: Sequence[str], prefill: str
    ) -> tuple[Reply, int]:
        entries, started = as_shown(tidied(history), 0), time.time()
        if not entries or entries[-1].role == "assistant":
            raise BadRequest("The conversation must end with a message from the user or a tool.")
        rows = list(map(self._row, entries))
        if not self.session.turns:
            self.session.note_prompt([Message(each.role, _shown(each)) for each in entries])
        answer, finish = await self.session.ask(rows, tools, estimated_tokens(prefill))
        reasoning, text = _reasoning_and_rest(answer.entry)
        if reasoning and answer.cut_off:
            self.session.reasoning_cut_off = True
        start = end_of_echo(text, prefill)
        rest, stopped_at = up_to_stop(text[start:], stop)
        finish = "stop" if stopped_at and finish == "turn_tokens" else finish
        entry, malformed = ChatMessage("assistant", text[:start] + rest, (), reasoning), False
        # A reply that was cut off may have been about to make more calls.
        if tools and finish == "stop" and not stopped_at:
            entry, malformed = _with_calls(entry, answer.entry.calls, tools)
        turn = Turn(
            0, 0, [], array("i"), started, reply=_shown(entry), finish="malformed_call" if malformed else finish
        )
        self._keep(turn, entries, [*rows, self._remembered(entry, answer)], tools, answer.sampled_tokens)
        tokens = (answer.prompt_tokens, answer.sampled_tokens)
        if entry.calls:
            return Reply(entry, "calls", *tokens), start
        return Reply(entry, "stop" if finish == "stop" else "length", *tokens, malformed, stopped_at), start

    def _row(self, entry: ChatMessage) -> Json:
        """Clients rewrite a reply in many ways. The server gets it back as it was."""
        if entry.role == "assistant" and (known := self._own_rows.get(key_of(entry))):
            return known
        return row_of(replace(entry, call_id=self._own_ids.get(entry.call_id, entry.call_id)))

    def _remembered(self, entry: ChatMessage, answer: Answer) -> Json:
        pairs = list(zip(entry.calls, answer.entry.calls, strict=False))
        calls = tuple(
            replace(theirs, id=theirs.id or ours.id, arguments=theirs.arguments or {}) for ours, theirs in pairs
        )
        self._own_ids |= {ours.id: theirs.id or ours.id for ours, theirs in pairs}
        row = row_of(replace(entry, calls=calls)) | answer.own_fields
        for call, extra in zip(row.get("tool_calls", ()), answer.call_extras, strict=False):
            call |= extra
        self._own_rows[key_of(entry)] = row
        return row

    def _keep(
        self, turn: Turn, entries: list[ChatMessage], rows: list[Json], tools: Sequence[Tool], sampled: int
    ) -> None:
        """A turn holds only what is new to its segment. A history that was rewritten begins another."""
        fitting = (
            each
            for each in self._threads
            if each.tools == list(tools) and len(each.rows) < len(rows) and each.rows == rows[: len(each.rows)]
        )
        thread = max(fitting, key=lambda each: len(each.rows), default=_Thread(list(tools)))
        known, thread.rows = len(thread.rows), rows
        self._threads = [thread, *(each for each in self._threads if each is not thread)][:_THREADS]
        turn.messages = [Message(each.role, _shown(each)) for each in entries[known:]]
        record = {"tools": [] if known else list(map(tool_row, tools)), "messages": rows[known:]}
        self.session.keep(turn, thread.chain, sampled, record)


def _reasoning_and_rest(entry: ChatMessage) -> tuple[str, str]:
    """A server without a parser for reasoning leaves it in the text. Some templates open the tag themselves."""
    reasoning, closed, rest = entry.text.partition("</think>")
    if entry.reasoning or not (closed or reasoning.lstrip().startswith("<think>")):
        return entry.reasoning, entry.text
    return reasoning.lstrip().removeprefix("<think>").strip("\n"), rest.lstrip("\n")


def _with_calls(entry: ChatMessage, calls: Sequence[ToolCall], tools: Sequence[Tool]) -> tuple[ChatMessage, bool]:
    """The entry, and whether it tried to call a tool and failed."""
    schemas, read = {tool.name: tool.parameters for tool in tools}, []
    for call in calls:
        try:
            found = DECODER.decode(call.arguments or "{}") if isinstance(call.arguments, str) else call.arguments
        except (ValueError, RecursionError):
            found = None
        if not call.name or not isinstance(found, dict) or too_deep(found):
            return replace(entry, text=f"{entry.text}\n{call.name}({call.arguments})".lstrip()), True
        read.append(
            ToolCall(f"call_{secrets.token_hex(12)}", call.name, typed(found, schemas.get(call.name, {}), False))
        )
    return replace(entry, calls=tuple(read)), not read and TOOL_CALL_OPEN in entry.text


def _shown(entry: ChatMessage) -> str:
    calls = [
        FORMATS["hermes"].written(each.name, each.arguments) for each in entry.calls if isinstance(each.arguments, dict)
    ]
    return "\n".join(filter(None, [entry.reasoning and f"<think>\n{entry.reasoning}\n</think>", entry.text, *calls]))
