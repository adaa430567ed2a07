"""How the expert gets to the place of an edit. It knows the place, but takes only steps that the episode suggests."""

import keyword
import re
import shlex
from dataclasses import dataclass

from appliance.gym.demonstrations.expert.edits import Definition, Edit, definitions, enclosing
from appliance.gym.demonstrations.expert.knowledge import CannotDemonstrate, Knowledge, Move, Moves
from appliance.gym.demonstrations.expert.toolsets import Toolset

_CODE_WORD = re.compile(r"[A-Za-z_]\w{2,}(?=[(`])|\b(?:[A-Za-z]+_\w+|[A-Za-z][a-z]+[A-Z]\w*)\b", re.ASCII)
"""A name that is called or quoted, or that no prose would hold."""
_NEAR_LINES = 60
"""Reading on is quicker than another search."""


@dataclass(frozen=True)
class Finder:
    tools: Toolset
    known: Knowledge

    def shell(self, command: str) -> Moves[str]:
        result = yield Move(self.tools.shell(command))
        self.known.add(result)
        return result

    def read_up_to(self, path: str, text: str, edit: Edit) -> Moves[None]:
        """Search and read until the lines that `edit` replaces in the file have been shown."""
        found = definitions(path, text)
        around = enclosing(found, edit.first_line, edit.last_line)
        if self.known.has_read(path, edit):
            return
        line: int | None = None
        if not (around and self.known.has_word(around[0].name)):
            line = yield from self._follow_a_lead(path, text, found, edit)
        if around and self.known.has_word(around[0].name) and not self.known.has_read(path, edit):
            line = yield from self._search(f"{around[0].keyword} {around[0].name}", path, edit)
        if self.known.has_read(path, edit):
            return
        yield from self.list_down_to(path)
        if around and not _is_near(line, edit) and around[0].first_line > (line or 1) and not _is_near(1, edit):
            outline = yield from self.shell(f"grep -nE '^ *(async def|def|class) ' {shlex.quote(path)}")
            line = _last_before(re.findall(r"^(\d+):", outline, re.MULTILINE), edit) or line
        page: int | None = line or 1
        while not self.known.has_read(path, edit):
            if page is None or page > edit.last_line:
                raise CannotDemonstrate("the agent's tools do not show the lines to change")
            page = yield from self._read(path, text, page)

    def list_down_to(self, path: str) -> Moves[None]:
        """List folders until the path's name has been shown."""
        parts = path.split("/")
        for depth, name in enumerate(parts):
            folder = "/".join(parts[:depth])
            if any(self.known.has_path("/".join(parts[:end])) for end in range(depth + 1, len(parts) + 1)):
                continue
            words = ["ls", *["-A"] * name.startswith("."), *[folder] * bool(folder)]
            self.known.add_listing(folder, (yield from self.shell(shlex.join(words))))
            if not self.known.has_path("/".join(parts[: depth + 1])):
                raise CannotDemonstrate("no listing shows the file to change")

    def _follow_a_lead(self, path: str, text: str, found: list[Definition], edit: Edit) -> Moves[int | None]:
        """Search for a name of the issue that the file has. Returns the last line before the edit that this shows."""
        words = set(_CODE_WORD.findall(self.known.prompt)) - set(keyword.kwlist)
        around = enclosing(found, edit.first_line, edit.last_line)
        lines = text.split("\n")
        for caller in (each for each in found if around and each.keyword == "def" and each.name in words):
            body = "\n".join(lines[caller.first_line - 1 : caller.last_line])
            if around[0].name not in re.findall(r"\w+", body):
                continue
            result = yield from self.shell(self._command(f"def {caller.name}"))
            page = caller.first_line if str(caller.first_line) in _hits(result, path) else None
            while page and page <= caller.last_line and not self.known.has_word(around[0].name):
                page = yield from self._read(path, text, page)
            return None
        if owner := next((each for each in around if each.name in words), None):
            return (yield from self._search(f"{owner.keyword} {owner.name}", path, edit))
        for line in reversed(lines[: edit.first_line]):
            if shared := words.intersection(re.findall(r"\w+", line)):
                return (yield from self._search(max(sorted(shared), key=len), path, edit))
        return None

    def _search(self, pattern: str, path: str, edit: Edit) -> Moves[int | None]:
        result = yield from self.shell(self._command(pattern, path.endswith(".py")))
        return _last_before(_hits(result, path), edit)

    def _command(self, pattern: str, in_python: bool = True) -> str:
        defines = in_python and " " in pattern
        command = f'grep -rnIw "{pattern}"'
        return command if defines else f"{command} | head -n 30"

    def _read(self, path: str, text: str, first_line: int) -> Moves[int | None]:
        """Returns the line at which the next page begins."""
        result = yield Move(self.tools.read(path, first_line))
        next_page = self.tools.next_page(result)
        self.known.add_page(path, range(first_line, next_page or text.count("\n") + 2), result)
        return next_page


def _hits(result: str, path: str) -> list[str]:
    """The line numbers that a search shows in the file."""
    return re.findall(rf"^(?:\./)?{re.escape(path)}:(\d+):", result, re.MULTILINE)


def _last_before(numbers: list[str], edit: Edit) -> int | None:
    return max((line for line in map(int, numbers) if line <= edit.first_line), default=None)


def _is_near(line: int | None, edit: Edit) -> bool:
    return line is not None and edit.first_line - line <= _NEAR_LINES
