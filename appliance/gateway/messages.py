"""A conversation with tools, in the one form that all three APIs are read into."""

import secrets
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]
FinishReason = Literal["stop", "calls", "length"]


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Json
    """A JSON Schema."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The model's call of a tool."""

    id: str
    name: str
    arguments: Json | str
    """A client's history may hold them as JSON text, which is read only if it has to be rendered."""


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """One message of a conversation."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    call_id: str = ""
    """The call that a tool's message answers."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The model's answer to one request."""

    message: ChatMessage
    finish: FinishReason
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    malformed: bool = False
    """Whether it tried to call a tool, and failed. All of it is then in the text."""
    stop: str = ""
    """The client's stop string that ended it, if one did."""


class BadRequest(Exception):
    """The client's mistake, in a sentence for its author."""


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
