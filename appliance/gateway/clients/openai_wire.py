"""Chat Completions as a client writes and reads it."""

import json
import re
from dataclasses import dataclass

from appliance.gateway.apis.exchange import arguments_of, arguments_text, field, objects, text_of
from appliance.gateway.messages import ChatMessage, Json, Tool, ToolCall

_REASONING = ("reasoning_content", "reasoning", "reasoning_details")
_HALF_CHARACTERS = re.compile("[\ud800-\udfff]")
_CHARACTERS_IN_A_TOKEN = 3


@dataclass(frozen=True)
class Answer:
    entry: ChatMessage
    """The arguments of its calls are not yet read."""
    cut_off: bool
    prompt_tokens: int
    sampled_tokens: int
    """Both are 0 if the server does not say."""
    own_fields: Json
    call_extras: list[Json]
    """Some servers want their reasoning, or a signature on each call, back as they gave it."""


def answer_of(body: Json) -> Answer:
    choice = body["choices"][0]
    if choice.get("finish_reason") in ("abort", "error"):
        raise ValueError("The server gave up on the reply.")
    message, usage = choice["message"], body.get("usage") or {}
    rows = objects(message, "tool_calls")
    functions = [(field(each, "id", ""), field(each, "function", {})) for each in rows]
    calls = tuple(ToolCall(name, field(each, "name", ""), arguments_of(each, "arguments")) for name, each in functions)
    own = {name: message[name] for name in _REASONING if message.get(name)}
    reasoning = next((each for each in own.values() if isinstance(each, str)), "")
    return Answer(
        ChatMessage("assistant", text_of(message, "content"), calls, reasoning),
        choice.get("finish_reason") in ("length", "model_length"),
        max(0, int(usage.get("prompt_tokens") or 0)),
        max(0, int(usage.get("completion_tokens") or 0)),
        own,
        [{"extra_content": each["extra_content"]} if each.get("extra_content") else {} for each in rows],
    )


def row_of(entry: ChatMessage) -> Json:
    row: Json = {"role": entry.role, "content": entry.text or (None if entry.calls else "")}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_text(call.arguments)},
        }
        for call in entry.calls
    ]
    return row | {key: value for key, value in (("tool_calls", calls), ("tool_call_id", entry.call_id)) if value}


def tool_row(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def encode_json(value: object) -> bytes:
    """A file's undecodable bytes reach us as lone surrogates, which servers refuse."""
    return _HALF_CHARACTERS.sub("\ufffd", json.dumps(value, ensure_ascii=False)).encode()


def estimated_tokens(text: str) -> int:
    """On the high side for code and for English."""
    return -(-len(text) // _CHARACTERS_IN_A_TOKEN)
