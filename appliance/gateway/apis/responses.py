"""OpenAI's Responses."""

import itertools
import time
from collections.abc import Iterator

from appliance.gateway.apis.exchange import (
    Exchange,
    Problem,
    arguments_of,
    arguments_text,
    event,
    field,
    objects,
    required,
    role_of,
    text_of,
    tool_of,
)
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply, Tool, ToolCall

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_REMEMBERED = 16
# For each kind of item: the field that is streamed, and the name of its events.
_STREAMED = {
    "reasoning": ("summary", "reasoning_summary_part", "reasoning_summary_text", "summary_index"),
    "message": ("content", "content_part", "output_text", "content_index"),
}
_CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class Response(Exchange):
    def __init__(self, body: Json, earlier: dict[str, list[ChatMessage]]) -> None:
        super().__init__(body, earlier)
        if (previous := field(body, "previous_response_id", "")) and previous not in earlier:
            raise Problem(
                400, "previous_response_not_found", f"Only an episode's last {_REMEMBERED} responses are kept."
            )
        if body.get("conversation"):
            raise BadRequest("`conversation` is not supported. Send the history, or `previous_response_id`.")
        said = body.get("input")
        new = [ChatMessage("user", said)] if isinstance(said, str) else list(map(_entry, objects(body, "input")))
        self._input = [*earlier.get(previous, []), *new]
        self._earlier = earlier if field(body, "store", True) else {}
        self._extras: dict[str, Json] = {}
        self.history = [ChatMessage("system", field(body, "instructions", "")), *self._input]
        self.tools = [tool for spec in objects(body, "tools") for tool in self._tools(spec)]
        self.stop = []
        self._created = int(time.time())
        self._numbers = itertools.count()

    def answer(self, reply: Reply) -> Json:
        self._earlier[f"resp_{self.id}"] = [*self._input, reply.entry]
        if len(self._earlier) > _REMEMBERED:
            del self._earlier[next(iter(self._earlier))]
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
        done = self._response("completed") | {"output": list(self._items(reply.entry)), "usage": usage}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return done | cut if reply.finish == "length" else done

    def opening(self, prompt_tokens: int) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.heartbeat()

    def heartbeat(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def events(self, reply: Reply) -> Iterator[bytes]:
        response = self.answer(reply)
        for index, item in enumerate(response["output"]):
            yield from self._item_events(item, {"output_index": index})
        yield self._event(response["status"], response=response)

    def failure(self, problem: Problem) -> bytes:
        error = {"code": "server_error" if problem.status >= 500 else problem.code, "message": problem.message}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _tools(self, spec: Json, namespace: str = "") -> Iterator[Tool]:
        """Tools that OpenAI's servers run, such as web search, are left out."""
        kind = spec.get("type")
        if kind in ("shell", "local_shell", "apply_patch"):
            raise BadRequest(f"The model does not know the tool type {kind}. Give the tool as a function.")
        if kind == "namespace" and not namespace:
            yield from (tool for each in objects(spec, "tools") for tool in self._tools(each, required(spec, "name")))
        elif kind in ("function", "custom"):
            tool = tool_of(spec | {"parameters": _FREE_TEXT} if kind == "custom" else spec, "parameters")
            name, grammar = _full_name(namespace, tool.name), field(field(spec, "format", {}), "definition", "")
            extras = {"type": "custom_tool_call" if kind == "custom" else "function_call", "name": tool.name}
            self._extras[name] = extras | ({"namespace": namespace} if namespace else {})
            yield Tool(name, tool.description + (grammar and f"\nThe input's grammar:\n{grammar}"), tool.parameters)

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": self._created, "model": self.model}
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return head | settings | {"status": status, "output": [], "error": None, "incomplete_details": None}

    def _items(self, entry: ChatMessage) -> Iterator[Json]:
        if entry.reasoning:
            yield {
                "id": f"rs_{self.id}",
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": entry.reasoning}],
            }
        if entry.text:
            part = {"type": "output_text", "text": entry.text, "annotations": []}
            yield {
                "id": f"msg_{self.id}",
                "type": "message",
                "role": "assistant",
                "status": "completed",
                "content": [part],
            }
        for call in entry.calls:
            item = {"id": f"fc_{call.id[5:]}", "call_id": call.id, "name": call.name, "status": "completed"}
            item |= self._extras.get(call.name, {"type": "function_call"})
            if item["type"] == "function_call" or isinstance(call.arguments, str):
                yield item | {"arguments": arguments_text(call.arguments)}
            else:
                # Anything but the one text argument goes as it is, for the tool to refuse.
                text = call.arguments.get("input")
                yield item | {"input": text if isinstance(text, str) else arguments_text(call.arguments)}

    def _item_events(self, item: Json, place: Json) -> Iterator[bytes]:
        inside = place | {"item_id": item["id"]}
        if item["type"] in _CALLS:
            name, events = _CALLS[item["type"]]
            yield self._event("output_item.added", **place, item=item | {name: "", "status": "in_progress"})
            yield self._event(f"{events}.delta", **inside, delta=item[name])
            yield self._event(f"{events}.done", **inside, name=item["name"], **{name: item[name]})
        else:
            name, part_events, text_events, index = _STREAMED[item["type"]]
            (part,), inside[index] = item[name], 0
            yield self._event("output_item.added", **place, item=item | {name: []})
            yield self._event(f"{part_events}.added", **inside, part=part | {"text": ""})
            yield self._event(f"{text_events}.delta", **inside, delta=part["text"], logprobs=[])
            yield self._event(f"{text_events}.done", **inside, text=part["text"], logprobs=[])
            yield self._event(f"{part_events}.done", **inside, part=part)
        yield self._event("output_item.done", **place, item=item)

    def _event(self, kind: str, /, **data: object) -> bytes:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **data})


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _entry(item: Json) -> ChatMessage:
    kind = field(item, "type", "message")
    if kind == "message":
        return ChatMessage(role_of(item, ("system", "developer", "user", "assistant")), text_of(item, "content"))
    if kind == "reasoning":
        return ChatMessage("assistant", "", reasoning=text_of(item, "content") or text_of(item, "summary"))
    if kind in _CALLS:
        arguments = arguments_of(item, "arguments") if kind == "function_call" else {"input": field(item, "input", "")}
        name = _full_name(field(item, "namespace", ""), required(item, "name"))
        return ChatMessage("assistant", "", (ToolCall(field(item, "call_id", ""), name, arguments),))
    if kind.removesuffix("_output") in _CALLS:
        return ChatMessage("tool", text_of(item, "output"), call_id=field(item, "call_id", ""))
    raise BadRequest(f"Input items of the type {kind[:100]!r} are not supported.")
