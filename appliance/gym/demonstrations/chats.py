"""Parses a row of training data: chat messages, ShareGPT, Alpaca, or a prompt and its completion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from appliance.gateway.apis.chat_completions import parse_message
from appliance.gateway.apis.exchange import field, objects, parse_tool
from appliance.gateway.arguments import is_too_deep
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Tool
from appliance.utils.text import one_line

Row = Mapping[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_ANSWER_COLUMNS = ("output", "response", "completion")


@dataclass(frozen=True)
class TrainingChat:
    """A conversation to train on. No two replies follow each other, and none comes first."""

    messages: list[ChatMessage]
    trained_indices: set[int]
    """The indices of the replies to train on."""
    tools: list[Tool]


def parse_chat(row: Row) -> TrainingChat:
    """Parse a row for SFT. Raises `BadRequest`."""
    answer = _first_column(row, _ANSWER_COLUMNS)
    if answer is None and _first_column(row, _CONVERSATION_COLUMNS) is None:
        cause = f"it has no `messages`, `conversations` or `output`. Its columns are: {_column_names(row)}."
        if "chosen" in row:
            cause += " These are pairs, which `appliance gym dpo` takes."
        raise BadRequest(cause)
    prompt = _prompt_messages(row)
    completion = [] if answer is None else _reply_messages(answer)
    return _build_chat(row, prompt, completion, train_on_prompt=True)


def parse_pair(row: Row) -> tuple[TrainingChat, TrainingChat]:
    """Parse a row for DPO into its chosen and its rejected chat. Raises `BadRequest`.

    Each column holds either a whole conversation, or what follows the row's prompt.
    """
    if row.get("chosen") is None or row.get("rejected") is None:
        raise BadRequest(f"it lacks `chosen` or `rejected`. Its columns are: {_column_names(row)}.")
    chosen = _reply_messages(row["chosen"])
    rejected = _reply_messages(row["rejected"])
    is_whole = bool(chosen) and _parse_message(chosen[0]).role != "assistant"
    prompt = [] if is_whole else _prompt_messages(row)
    chosen_chat = _build_chat(row, prompt, chosen, train_on_prompt=False)
    rejected_chat = _build_chat(row, prompt, rejected, train_on_prompt=False)
    return chosen_chat, rejected_chat


def _prompt_messages(row: Row) -> list[Json]:
    """Return the row's messages, less those in a column of their own for the answer."""
    conversation = _first_column(row, _CONVERSATION_COLUMNS)
    if conversation is not None:
        return _message_list(_decode_json(conversation))
    if isinstance(row.get("prompt"), list):
        return _message_list(row["prompt"])
    return _alpaca_messages(dict(row))


def _alpaca_messages(row: Json) -> list[Json]:
    history = field(row, "history", [])
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRequest("`history` must hold pairs of a question and its answer.")
    messages = []
    for earlier_question, earlier_answer in history:
        messages.append({"role": "user", "content": earlier_question})
        messages.append({"role": "assistant", "content": earlier_answer})
    parts = [field(row, "instruction", ""), field(row, "input", "")]
    question = "\n\n".join(filter(None, parts)) or field(row, "prompt", "")
    if not question:
        raise BadRequest(f"it has no `instruction` or `prompt`. Its columns are: {_column_names(row)}.")
    return [*messages, {"role": "user", "content": question}]


def _build_chat(row: Row, prompt: list[Json], completion: list[Json], train_on_prompt: bool) -> TrainingChat:
    """Join a prompt and its completion, with the row's system prompt and tools. A reply of weight 0 is not trained."""
    raw_messages = prompt + completion
    if is_too_deep([*raw_messages, row.get("tools")]):
        raise BadRequest("it is nested too deeply.")
    messages: list[ChatMessage] = []
    trained_indices = set()
    for position, raw in enumerate(raw_messages):
        message = _parse_message(raw)
        if message.role == "assistant":
            if all(earlier.role == "system" for earlier in messages):
                continue
            if messages[-1].role == "assistant":
                message = _merge_replies(messages.pop(), message)
            is_wanted = raw.get("weight") != 0 and (train_on_prompt or position >= len(prompt))
            if is_wanted and (message.text.strip() or message.calls):
                trained_indices.add(len(messages))
        messages.append(message)

    system = field(dict(row), "system", "")
    begins_with_system = bool(messages) and messages[0].role == "system"
    if system and not begins_with_system:
        messages.insert(0, ChatMessage("system", system))
        trained_indices = {index + 1 for index in trained_indices}
    raw_tools = objects({"tools": _decode_json(row.get("tools") or [])}, "tools")
    tools = [parse_tool(field(tool, "function", tool), "parameters") for tool in raw_tools]
    return TrainingChat(messages, trained_indices, tools)


def _merge_replies(first: ChatMessage, second: ChatMessage) -> ChatMessage:
    text = "\n".join(filter(None, [first.text, second.text]))
    return replace(first, text=text, calls=first.calls + second.calls)


def _reply_messages(value: object) -> list[Json]:
    """Return an answer as a list of messages. It may also be a text, a number or a single message."""
    if isinstance(value, str | int | float):
        return [{"role": "assistant", "content": str(value)}]
    return _message_list([value] if isinstance(value, dict) else value)


def _message_list(value: object) -> list[Json]:
    return objects({"messages": value}, "messages")


def _parse_message(raw: Json) -> ChatMessage:
    """Parse a message in OpenAI's form or in ShareGPT's."""
    role = field(raw, "role", "") or field(raw, "from", "")
    content = raw["value"] if raw.get("value") is not None else raw.get("content")
    if role == "function_call":
        calls = _reply_messages(_decode_json(content))
        return parse_message({"role": "assistant", "tool_calls": [{"function": call} for call in calls]})
    role = role.lower()
    return parse_message(raw | {"role": _ROLES.get(role, role), "content": content})


def _decode_json(value: object) -> object:
    """Decode a string as JSON, since some data sets keep a list that way. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRequest(f"{one_line(str(value), 60)!r} should be JSON.") from None


def _first_column(row: Row, names: tuple[str, ...]) -> object:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _column_names(row: Row) -> str:
    return one_line(", ".join(row)) or "none"
