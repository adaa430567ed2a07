"""Anthropic's Messages."""

from collections.abc import Iterator

from appliance.gateway.apis.exchange import (
    Exchange,
    Problem,
    arguments_of,
    arguments_text,
    event,
    field,
    joined,
    objects,
    required,
    role_of,
    stop_strings,
    text_of,
    tool_of,
)
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply, ToolCall

_FINISH = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
_BUILT_INTO_CLAUDE = ("bash_", "text_editor_", "computer_", "memory_")
_NOT_TEXT = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class AnthropicMessage(Exchange):
    def __init__(self, body: Json, earlier: dict[str, list[ChatMessage]]) -> None:
        super().__init__(body, earlier)
        self.history = [ChatMessage("system", text_of(body, "system"))]
        self.history += [entry for message in objects(body, "messages") for entry in _entries(message)]
        for spec in objects(body, "tools"):
            if field(spec, "type", "").startswith(_BUILT_INTO_CLAUDE):
                raise BadRequest(f"The model does not know the tool {spec['type'][:60]}. Give it with an input_schema.")
        # The other tools without a schema are run by Anthropic's servers.
        self.tools = [tool_of(each, "input_schema") for each in objects(body, "tools") if "input_schema" in each]
        self.stop = stop_strings(body, "stop_sequences")

    def answer(self, reply: Reply) -> Json:
        return self._message(self._blocks(reply), _usage(reply)) | _ending(reply)

    def opening(self, prompt_tokens: int) -> bytes:
        message = self._message([], {"input_tokens": prompt_tokens, "output_tokens": 0})
        return event({"type": "message_start", "message": message | {"stop_reason": None, "stop_sequence": None}})

    def heartbeat(self) -> bytes:
        return event({"type": "ping"})

    def events(self, reply: Reply) -> Iterator[bytes]:
        for index, block in enumerate(self._blocks(reply)):
            empty: Json
            if block["type"] == "tool_use":
                empty, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": arguments_text(block["input"])}],
                )
            else:
                empty = {name: "" for name in block if name != "type"}
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            yield from (event({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)})
        yield event({"type": "message_stop"})

    @staticmethod
    def error(problem: Problem) -> Json:
        kind = _ERRORS.get(problem.status, "api_error" if problem.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": problem.message}}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "usage": usage}

    def _blocks(self, reply: Reply) -> list[Json]:
        entry = reply.entry
        # Without a signature, some clients send the reasoning back as text.
        blocks: list[Json] = [{"type": "thinking", "thinking": entry.reasoning, "signature": self.id}] * bool(
            entry.reasoning
        )
        blocks += [{"type": "text", "text": entry.text}] * bool(entry.text)
        return blocks + [
            {"type": "tool_use", "id": each.id, "name": each.name, "input": each.arguments} for each in entry.calls
        ]


def _entries(message: Json) -> Iterator[ChatMessage]:
    role = role_of(message, ("user", "assistant", "system"))
    if isinstance(content := message.get("content"), str):
        yield ChatMessage(role, content)
        return
    blocks = objects(message, "content")
    of = {kind: [block for block in blocks if block.get("type") == kind] for kind in _NOT_TEXT}
    rest = [block for block in blocks if block.get("type") not in _NOT_TEXT]
    yield from (
        ChatMessage(
            "tool",
            text_of(each, "content") or "Error." * bool(each.get("is_error")),
            call_id=field(each, "tool_use_id", ""),
        )
        for each in of["tool_result"]
    )
    if role == "assistant":
        calls = tuple(
            ToolCall(field(each, "id", ""), required(each, "name"), arguments_of(each, "input"))
            for each in of["tool_use"]
        )
        yield ChatMessage(role, joined(rest), calls, "\n".join(field(each, "thinking", "") for each in of["thinking"]))
    elif rest:
        yield ChatMessage(role, joined(rest))


def _ending(reply: Reply) -> Json:
    stopped = reply.finish == "stop" and reply.stop
    return {"stop_reason": "stop_sequence" if stopped else _FINISH[reply.finish], "stop_sequence": stopped or None}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens}
