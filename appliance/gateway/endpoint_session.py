"""Replies from an endpoint to a whole history, and a record of both."""

import secrets
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from appliance.gateway.arguments import DECODER, too_deep, typed
from appliance.gateway.clients.openai_wire import Answer, encode_json, estimated_tokens, row_of, tool_row
from appliance.gateway.endpoint.prefill import end_of_echo, request_for
from appliance.gateway.endpoint.session import EndpointSession
from appliance.gateway.history import Key, as_shown, key_of, tidied
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply, Tool, ToolCall
from appliance.gateway.session import SegmentBuilder, up_to_stop
from appliance.gateway.tokens.tool_formats import FORMATS, TOOL_CALL_OPEN
from appliance.records import Message, Turn

_THREADS = 64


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

    async def continued(
        self, history: list[ChatMessage], new: Sequence[ChatMessage], prefill: str, stop: Sequence[str]
    ) -> Reply:
        """Its text is what the model writes after `prefill`. `history` gets the new entries and the reply."""
        entries, request = list(new), request_for(prefill)
        if prefill and entries and entries[-1].role == "user":
            entries[-1] = ChatMessage("user", f"{entries[-1].text}\n\n{request}")
        elif prefill or not entries:
            entries.append(ChatMessage("user", request if prefill else "Go on."))
        reply, start = await self._turn([*history, *entries], (), stop, prefill)
        history += [*entries, reply.entry]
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
