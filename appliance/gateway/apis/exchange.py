"""What the three APIs share: one request, read and answered."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply, Tool

MODEL = "policy"
_MAX_ITEMS = 20_000
_KINDS = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}
_T = TypeVar("_T", str, list[Any], Json, bool)


@dataclass(eq=False)
class Problem(Exception):
    status: int
    code: str
    message: str


class Exchange(ABC):
    """Sampling settings in the request are ignored: the recipe's hold."""

    history: list[ChatMessage]
    tools: list[Tool]
    stop: list[str]

    def __init__(self, body: Json, earlier: dict[str, list[ChatMessage]]) -> None:
        """`earlier` is the episode's place for an API that remembers."""
        self.stream = field(body, "stream", False)
        self.model = field(body, "model", MODEL)[:200]
        self.id = secrets.token_hex(12)

    @abstractmethod
    def answer(self, reply: Reply) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> bytes: ...

    @abstractmethod
    def heartbeat(self) -> bytes:
        """An event with no content. Some clients take a comment for silence."""

    @abstractmethod
    def events(self, reply: Reply) -> Iterator[bytes]: ...

    def failure(self, problem: Problem) -> bytes:
        """For a stream that has begun."""
        return event(self.error(problem))

    @staticmethod
    def error(problem: Problem) -> Json:
        kind = "server_error" if problem.status >= 500 else "invalid_request_error"
        return {"error": {"message": problem.message, "type": kind, "param": None, "code": problem.code}}


def event(data: Json) -> bytes:
    return (f"event: {data['type']}\n" if "type" in data else "").encode() + f"data: {json.dumps(data)}\n\n".encode()


def field(owner: Json, name: str, default: _T) -> _T:
    """A null counts as absent."""
    if (value := owner.get(name)) is None:
        return default
    if not isinstance(value, type(default)):
        raise BadRequest(f"`{name}` must be {_KINDS[type(default)]}.")
    return value


def required(owner: Json, name: str) -> str:
    if not (value := field(owner, name, "")):
        raise BadRequest(f"`{name}` is missing.")
    return value


def objects(owner: Json, name: str) -> list[Json]:
    items = field(owner, name, [])
    if len(items) > _MAX_ITEMS or not all(isinstance(item, dict) for item in items):
        raise BadRequest(f"`{name}` must be an array of at most {_MAX_ITEMS} objects.")
    return items


def text_of(owner: Json, name: str) -> str:
    value = owner.get(name)
    return value if isinstance(value, str) else joined(objects(owner, name))


def joined(parts: Iterable[Json]) -> str:
    """The model reads only text, and is told where something else was."""
    return "\n".join(
        field(part, "text", "") if "text" in part else f"[{field(part, 'type', '')[:40]} left out]" for part in parts
    )


def role_of(message: Json, allowed: tuple[str, ...]) -> str:
    if (role := field(message, "role", "")) not in allowed:
        raise BadRequest(f"A message's `role` must be one of: {', '.join(allowed)}.")
    return "system" if role == "developer" else role


def tool_of(spec: Json, schema: str) -> Tool:
    parameters = field(spec, schema, {}) or {"type": "object", "properties": {}}
    return Tool(required(spec, "name"), field(spec, "description", ""), parameters)


def stop_strings(body: Json, name: str) -> list[str]:
    value = body.get(name)
    strings = [value] if isinstance(value, str) else field(body, name, [])
    if len(strings) > 16 or not all(isinstance(each, str) and len(each) <= 1000 for each in strings):
        raise BadRequest(f"`{name}` must be at most 16 strings of at most 1000 characters.")
    return [each.encode(errors="replace").decode() for each in strings if each]


def arguments_text(arguments: Json | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def arguments_of(owner: Json, name: str) -> Json | str:
    value = owner.get(name)
    return value if isinstance(value, dict) else field(owner, name, "")
