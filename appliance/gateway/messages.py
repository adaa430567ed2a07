"""A conversation with tools, in the one form that all three APIs are read into."""

from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Json
    """A JSON Schema."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: Json | str
    """A client's history may hold them as JSON text, which is read only if it has to be rendered."""


@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    call_id: str = ""
    """The call that a tool's entry answers."""


@dataclass(frozen=True, slots=True)
class Reply:
    entry: ChatMessage
    finish: Literal["stop", "calls", "length"]
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    malformed: bool = False
    """It tried to call a tool, and failed. All of it is then in the text."""
    stop: str = ""
    """The client's stop string that ended it, if one did."""


class BadRequest(Exception):
    """The client's mistake, in a sentence for its author."""
