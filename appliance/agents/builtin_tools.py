"""The tools of the `builtin` agent. Each answers in few words, and a failure says what to do instead."""

import ast
import posixpath
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from appliance.gateway.messages import Json, Tool
from appliance.records import SYMLINK
from appliance.sandbox.client import Sandbox

_SECONDS = 120
_AROUND_AN_EDIT = 3
_LONGEST_LINE = 400
_CHECKED_CHARACTERS = 300_000
_TYPES = {"string": str, "integer": int}


def _tool(name: str, description: str, required: Mapping[str, str], **optional: str) -> Tool:
    properties = {key: {"type": kind} for key, kind in {**required, **optional}.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(required)})


TOOLS = (
    _tool(
        "shell",
        f"Run a bash command. Each starts in the repository, with no network and {_SECONDS} s unless seconds is given.",
        {"command": "string"},
        seconds="integer",
    ),
    _tool("view", "Show a file with line numbers.", {"path": "string"}, first_line="integer", last_line="integer"),
    _tool(
        "edit",
        "Replace the one place where old occurs in a file with new. Leave old out to create a file.",
        {"path": "string", "new": "string"},
        old="string",
    ),
    _tool("submit", "Finish, and hand in the files as they are.", {}),
)


class ToolError(Exception):
    """Goes to the model as the tool's result."""


def checked(name: str, arguments: Json) -> Json:
    if not (tool := next((each for each in TOOLS if each.name == name), None)):
        raise ToolError(f"There is no such tool. Use {', '.join(each.name for each in TOOLS)}.")
    properties, required = tool.parameters["properties"], tool.parameters["required"]
    fits = all(key in properties and type(value) is _TYPES[properties[key]["type"]] for key, value in arguments.items())
    if name != "submit" and not (fits and arguments.keys() >= set(required)):
        usage = ", ".join(
            f"{key} ({'' if key in required else 'optional '}{each['type']})" for key, each in properties.items()
        )
        raise ToolError(f"{name} takes {usage}.")
    return arguments


@dataclass
class Tools:
    sandbox: Sandbox
    root: str
    room: int = 0
    """The characters that a result may have."""

    async def shell(self, command: str, seconds: int = _SECONDS) -> str:
        allowed = min(max(seconds, 1), self.sandbox.limits.seconds)
        done = await self.sandbox.run(command, allowed)
        if done.limit:
            ending = f"Stopped after {allowed:g} s." if done.limit == "time" else f"Stopped at the {done.limit} limit."
        else:
            ending = f"Exit status {done.exit_code}." if done.exit_code else "" if done.output.strip() else "No output."
        return "\n".join(filter(None, [clipped(done.output.rstrip(), self.room), ending]))

    async def view(self, path: str, first_line: int = 1, last_line: int = -1) -> str:
        if (text := await self._text(path)) is None:
            raise ToolError(f"There is no file {path}. List a folder with shell.")
        lines = _lines(text)
        if not lines or max(first_line, 1) > len(lines) or 0 < last_line < first_line:
            return f"The file has {len(lines)} lines."
        return self._numbered(lines, max(first_line, 1), last_line if last_line > 0 else len(lines))

    async def edit(self, path: str, new: str, old: str = "") -> str:
        before = await self._text(path)
        if not old:
            if before:
                raise ToolError(f"{path} exists. Give the text to replace as old.")
            await self.sandbox.write_text(self._relative(path), new)
            return f"Created {path}.{_syntax_warning(path, '', new)}"
        if before is None:
            raise ToolError(f"There is no file {path}. Leave old out to create it.")
        if before.count("\r\n") == before.count("\n") > 0:
            old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
        if (at := before.find(old)) < 0 or before.find(old, at + 1) >= 0:
            raise ToolError(self._why_not(before, old))
        if old == new:
            raise ToolError("old and new are the same.")
        after = before.replace(old, new)
        await self.sandbox.write_text(self._relative(path), after)
        first = before.count("\n", 0, at) + 1
        shown = self._numbered(
            _lines(after), max(first - _AROUND_AN_EDIT, 1), first + new.count("\n") + _AROUND_AN_EDIT
        )
        return f"Edited. It now reads:\n{shown}{_syntax_warning(path, before, after)}"

    def _why_not(self, text: str, old: str) -> str:
        lines, wanted = _lines(text), [line.strip() for line in _lines(old) if line.strip()]
        places = [number for number, line in enumerate(lines, 1) if wanted and wanted[0] in line]
        if old in text:
            return f"old occurs more than once; see lines {', '.join(map(str, places[:10]))}. Include more of the text."
        if not places:
            return "old is not in the file. View the file, and copy the text exactly, without line numbers."

        def likeness(number: int) -> int:
            return len(set(wanted).intersection(map(str.strip, lines[number - 1 : number + 2 * len(wanted)])))

        best = max(places[:100], key=likeness)
        shown = self._numbered(lines, best, best + old.count("\n"))
        return f"old is not in the file. It must match exactly, indentation too. The closest text is:\n{shown}"

    def _numbered(self, lines: list[str], first: int, last: int) -> str:
        shown, left = list[str](), self.room
        for number, line in enumerate(lines[first - 1 : last], first):
            text = f"{number}|{line[:_LONGEST_LINE]}{'...' * (len(line) > _LONGEST_LINE)}"
            if (left := left - len(text) - 1) < 0 and shown:
                return "\n".join([*shown, f"[Lines {number} to {len(lines)} are not shown.]"])
            shown.append(text)
        return "\n".join(shown)

    async def _text(self, path: str) -> str | None:
        found = await self.sandbox.read_file(self._relative(path))
        text = found.data.decode(errors="surrogateescape")
        if found.mode == SYMLINK:
            raise ToolError(f"{path} is a link to {text}.")
        if "\0" in text:
            raise ToolError(f"{path} is not text.")
        return text if found.mode else None

    def _relative(self, path: str) -> str:
        relative = posixpath.relpath(posixpath.join(self.root, path), self.root)
        if relative.partition("/")[0] in (".", ".."):
            raise ToolError(f"Give the path of a file in {self.root}. For anything else, use shell.")
        return relative


def clipped(text: str, room: int) -> str:
    """The end of an output usually says the most."""
    if len(text) <= room:
        return text
    head = room // 3
    return f"{text[:head]}\n[{len(text) - room} characters are left out.]\n{text[head - room :]}"


def _lines(text: str) -> list[str]:
    """Numbered as grep and Python number them."""
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")] if text else []


def _syntax_warning(path: str, before: str, after: str) -> str:
    if not path.endswith(".py") or len(after) > _CHECKED_CHARACTERS or not (error := _syntax_error(after)):
        return ""
    # The file may be for another Python than ours.
    return "" if _syntax_error(before) else f"\nWarning: the file now has a syntax error: {error}"


def _syntax_error(source: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except SyntaxError as error:
        return f"{error.msg}, on line {error.lineno}."
    except (ValueError, RecursionError, MemoryError):
        return "it cannot be read."
    return ""
