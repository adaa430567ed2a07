"""How each agent spells the expert's few actions, and how its tools answer."""

import re
from typing import Protocol

from appliance.errors import UserError
from appliance.gateway.messages import ChatMessage, ToolCall

_PI_PAGE_LINES = 40


class Toolset(Protocol):
    def shell(self, command: str) -> ChatMessage: ...

    def read(self, path: str, first_line: int) -> ChatMessage: ...

    def edit(self, path: str, old: str, new: str) -> ChatMessage: ...

    def create(self, path: str, text: str) -> ChatMessage: ...

    def finish(self) -> ChatMessage: ...

    def and_finish(self, edit: ChatMessage) -> ChatMessage:
        """The edit, in a reply that also ends the episode if the edit works, where the agent allows that."""

    def command_failed(self, result: str) -> bool: ...

    def was_edited(self, result: str) -> bool: ...

    def next_page(self, result: str) -> int | None:
        """The line from which a read says to go on, if the file has more."""


class _Builtin:
    def shell(self, command: str) -> ChatMessage:
        return _call("shell", command=command)

    def read(self, path: str, first_line: int) -> ChatMessage:
        return _call("view", path=path, first_line=first_line)

    def edit(self, path: str, old: str, new: str) -> ChatMessage:
        return _call("edit", path=path, old=old, new=new)

    def create(self, path: str, text: str) -> ChatMessage:
        return _call("edit", path=path, new=text)

    def finish(self) -> ChatMessage:
        return _call("submit")

    def and_finish(self, edit: ChatMessage) -> ChatMessage:
        return ChatMessage("assistant", "", edit.calls + self.finish().calls)

    def command_failed(self, result: str) -> bool:
        return bool(re.search(r"^(Exit status \d+\.|Stopped a.*\.)$", result, re.MULTILINE))

    def was_edited(self, result: str) -> bool:
        return result.startswith("Edited.")

    def next_page(self, result: str) -> int | None:
        found = re.search(r"^\[Lines (\d+) to \d+ are not shown\.\]$", result, re.MULTILINE)
        return int(found[1]) if found else None


class _Pi:
    def shell(self, command: str) -> ChatMessage:
        return _call("bash", command=command)

    def read(self, path: str, first_line: int) -> ChatMessage:
        return _call("read", path=path, offset=first_line, limit=_PI_PAGE_LINES)

    def edit(self, path: str, old: str, new: str) -> ChatMessage:
        return _call("edit", path=path, edits=[{"oldText": old, "newText": new}])

    def create(self, path: str, text: str) -> ChatMessage:
        return _call("write", path=path, content=text)

    def finish(self) -> ChatMessage:
        return ChatMessage("assistant", "I have fixed it.")

    def and_finish(self, edit: ChatMessage) -> ChatMessage:
        return edit

    def command_failed(self, result: str) -> bool:
        return bool(re.search(r"^Command (exited with code|timed out)", result, re.MULTILINE))

    def was_edited(self, result: str) -> bool:
        return result.startswith("Successfully")

    def next_page(self, result: str) -> int | None:
        found = re.search(r"Use offset=(\d+) to continue\.\]\s*$", result)
        return int(found[1]) if found else None


_TOOLSETS: dict[str, Toolset] = {"builtin": _Builtin(), "pi": _Pi()}


def toolset_of(agent: str) -> Toolset:
    if agent not in _TOOLSETS:
        raise UserError(
            f"Gold patches can be demonstrated for the agents {' and '.join(_TOOLSETS)}, and agent.name is {agent!r}.",
            "Choose one of those, or set warm_start.demonstrations = 0. "
            "`appliance gym collect --endpoint` gets demonstrations for any agent from a stronger model.",
        )
    return _TOOLSETS[agent]


def _call(name: str, **arguments: object) -> ChatMessage:
    return ChatMessage("assistant", "", (ToolCall("", name, arguments),))
