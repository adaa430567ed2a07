"""OpenAI's Chat Completions."""

import time
from collections.abc import Iterator

from appliance.gateway.apis.exchange import (
    Exchange,
    arguments_of,
    arguments_text,
    event,
    field,
    objects,
    required,
    role_of,
    stop_strings,
    text_of,
    tool_of,
)
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply, ToolCall

_FINISH = {"stop": "stop", "calls": "tool_calls", "length": "length"}


class ChatCompletion(Exchange):
    def __init__(self, body: Json, earlier: dict[str, list[ChatMessage]]) -> None:
        super().__init__(body, earlier)
        if body.get("n") not in (None, 1):
            raise BadRequest("`n` must be 1.")
        if any(each.get("type", "function") != "function" for each in objects(body, "tools")):
            raise BadRequest("Chat Completions takes only tools of the type `function` here.")
        self.history = list(map(entry_of, objects(body, "messages")))
        self.tools = [tool_of(field(each, "function", {}), "parameters") for each in objects(body, "tools")]
        self.stop = stop_strings(body, "stop")
        self._wants_usage = field(field(body, "stream_options", {}), "include_usage", False)
        self._head = {"id": f"chatcmpl-{self.id}", "created": int(time.time()), "model": self.model}

    def answer(self, reply: Reply) -> Json:
        entry = reply.entry
        message: Json = {"role": "assistant", "content": entry.text or (None if entry.calls else "")}
        message |= {"reasoning_content": entry.reasoning} if entry.reasoning else {}
        message |= {"tool_calls": list(map(_call, entry.calls))} if entry.calls else {}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _FINISH[reply.finish]}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def opening(self, prompt_tokens: int) -> bytes:
        return self._chunk({"role": "assistant"})

    def heartbeat(self) -> bytes:
        return self._chunk({})

    def events(self, reply: Reply) -> Iterator[bytes]:
        entry = reply.entry
        if entry.reasoning:
            yield self._chunk({"reasoning_content": entry.reasoning})
        if entry.text or not entry.calls:
            yield self._chunk({"content": entry.text})
        for index, call in enumerate(entry.calls):
            yield self._chunk({"tool_calls": [{"index": index} | _call(call)]})
        yield self._chunk({}, _FINISH[reply.finish])
        if self._wants_usage:
            yield event(self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(reply)})
        yield b"data: [DONE]\n\n"

    def _chunk(self, delta: Json, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return event(self._head | {"object": "chat.completion.chunk", "choices": [choice]})


def entry_of(message: Json) -> ChatMessage:
    role = role_of(message, ("system", "developer", "user", "assistant", "tool"))
    if role != "assistant":
        return ChatMessage(role, text_of(message, "content"), call_id=field(message, "tool_call_id", ""))
    functions = [(field(each, "id", ""), field(each, "function", {})) for each in objects(message, "tool_calls")]
    calls = tuple(ToolCall(name, required(each, "name"), arguments_of(each, "arguments")) for name, each in functions)
    return ChatMessage(role, text_of(message, "content"), calls, field(message, "reasoning_content", ""))


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_text(call.arguments)},
    }


def _usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.sampled_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.sampled_tokens, "total_tokens": total}
