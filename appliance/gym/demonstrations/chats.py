"""Reads a row of training data: chat messages, ShareGPT, Alpaca, or a prompt and its completion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from appliance.gateway.apis.chat_completions import entry_of
from appliance.gateway.apis.exchange import field, objects, tool_of
from appliance.gateway.arguments import too_deep
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Tool
from appliance.utils.text import one_line

Row = Mapping[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_CONVERSATIONS, _ANSWERS = ("messages", "conversations", "conversation"), ("output", "response", "completion")


@dataclass(frozen=True)
class Chat:
    entries: list[ChatMessage]
    """No two replies follow each other, and none comes first."""
    learnt: set[int]
    """The places of the replies to train on."""
    tools: list[Tool]


def chat_of(row: Row) -> Chat:
    """Raises `BadRequest`."""
    answer = _first(row, _ANSWERS)
    if answer is None and _first(row, _CONVERSATIONS) is None:
        hint = " These are pairs, which `appliance gym dpo` takes." * ("chosen" in row)
        raise BadRequest(f"it has no `messages`, `conversations` or `output`. Its columns are: {_columns(row)}.{hint}")
    if answer is None:
        return _chat(row, _prompt(row), [])
    return _chat(row, _prompt(row), _messages(answer, "assistant"))


def pair_of(row: Row) -> tuple[Chat, Chat]:
    """The chosen one and the rejected one. Each is a whole conversation, or what follows the row's prompt."""
    if row.get("chosen") is None or row.get("rejected") is None:
        raise BadRequest(f"it lacks `chosen` or `rejected`. Its columns are: {_columns(row)}.")
    chosen, rejected = (_messages(row[name], "assistant") for name in ("chosen", "rejected"))
    whole = bool(chosen) and _entry(chosen[0]).role != "assistant"
    prompt = [] if whole else _prompt(row)
    return _chat(row, prompt, chosen, not whole), _chat(row, prompt, rejected, not whole)


def _prompt(row: Row) -> list[Json]:
    if (conversation := _first(row, _CONVERSATIONS)) is not None:
        return _messages(_decoded(conversation), "")
    if isinstance(row.get("prompt"), list):
        return _messages(row["prompt"], "")
    history = field(dict(row), "history", [])
    if not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise BadRequest("`history` must hold pairs of a question and its answer.")
    earlier = [
        {"role": role, "content": text}
        for each in history
        for role, text in zip(("user", "assistant"), each, strict=True)
    ]
    texts = [field(dict(row), name, "") for name in ("instruction", "input")]
    if not (question := "\n\n".join(filter(None, texts)) or field(dict(row), "prompt", "")):
        raise BadRequest(f"it has no `instruction` or `prompt`. Its columns are: {_columns(row)}.")
    return [*earlier, {"role": "user", "content": question}]


def _chat(row: Row, prompt: list[Json], rest: list[Json], only_the_rest: bool = False) -> Chat:
    if too_deep([*prompt, *rest, row.get("tools")]):
        raise BadRequest("it is nested too deeply.")
    entries, learnt = list[ChatMessage](), set[int]()
    for place, message in enumerate([*prompt, *rest]):
        entry = _entry(message)
        if entry.role == "assistant" and all(each.role == "system" for each in entries):
            continue
        if entry.role == "assistant" and entries[-1].role == "assistant":
            last = entries.pop()
            entry = replace(last, text="\n".join(filter(None, [last.text, entry.text])), calls=last.calls + entry.calls)
        wanted = message.get("weight") != 0 and not (only_the_rest and place < len(prompt))
        if entry.role == "assistant" and wanted and (entry.text.strip() or entry.calls):
            learnt.add(len(entries))
        entries.append(entry)
    if (system := field(dict(row), "system", "")) and not any(each.role == "system" for each in entries[:1]):
        entries, learnt = [ChatMessage("system", system), *entries], {place + 1 for place in learnt}
    tools = objects({"tools": _decoded(row.get("tools") or [])}, "tools")
    return Chat(entries, learnt, [tool_of(field(each, "function", each), "parameters") for each in tools])


def _messages(value: object, role: str) -> list[Json]:
    """With a `role`, a text or a single message will do."""
    if role and isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    return objects({"messages": [value] if role and isinstance(value, dict) else value}, "messages")


def _entry(message: Json) -> ChatMessage:
    role = field(message, "role", "") or field(message, "from", "")
    content = message["value"] if message.get("value") is not None else message.get("content")
    if role == "function_call":
        calls = _messages(_decoded(content), "assistant")
        return entry_of({"role": "assistant", "tool_calls": [{"function": each} for each in calls]})
    return entry_of(message | {"role": _ROLES.get(role.lower(), role.lower()), "content": content})


def _decoded(value: object) -> object:
    """Some data sets keep a list as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRequest(f"{one_line(str(value), 60)!r} should be JSON.") from None


def _first(row: Row, names: tuple[str, ...]) -> object:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _columns(row: Row) -> str:
    return one_line(", ".join(row)) or "none"
