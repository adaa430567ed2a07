"""Takes the expert to the place of an edit. It knows the place, but takes only steps that the episode suggests."""

import keyword
import re
import shlex
from dataclasses import dataclass

from appliance.gym.demonstrations.expert.edits import Definition, TextEdit, enclosing_definitions, find_definitions
from appliance.gym.demonstrations.expert.knowledge import CannotDemonstrate, EpisodeKnowledge, ExpertTurn, Turns
from appliance.gym.demonstrations.expert.toolsets import Toolset

_CODE_WORD = re.compile(r"[A-Za-z_]\w{2,}(?=[(`])|\b(?:[A-Za-z]+_\w+|[A-Za-z][a-z]+[A-Z]\w*)\b", re.ASCII)
"""A name that is called or quoted, or that no prose would hold."""
_NEAR_LINES = 60
"""Within so many lines, reading on is quicker than another search."""


@dataclass(frozen=True)
class CodeNavigator:
    """The part of the expert that lists folders, searches and reads, and records what it sees."""

    tools: Toolset
    knowledge: EpisodeKnowledge

    def run_shell(self, command: str) -> Turns[str]:
        result = yield ExpertTurn(self.tools.shell(command))
        self.knowledge.add_result(result)
        return result

    def read_up_to(self, path: str, text: str, edit: TextEdit) -> Turns[None]:
        """Search and read until the lines that `edit` replaces in the file have been shown."""
        if self.knowledge.has_read(path, edit):
            return
        definitions = find_definitions(path, text)
        enclosing = enclosing_definitions(definitions, edit.first_line, edit.last_line)
        target = enclosing[0] if enclosing else None
        line: int | None = None
        if not (target and self.knowledge.has_word(target.name)):
            line = yield from self._search_from_prompt(path, text, definitions, edit)
        if target and self.knowledge.has_word(target.name) and not self.knowledge.has_read(path, edit):
            line = yield from self._search(f"{target.keyword} {target.name}", path, edit)
        if self.knowledge.has_read(path, edit):
            return

        yield from self.list_down_to(path)
        start_line = line or 1
        if target and target.first_line > start_line and edit.first_line - start_line > _NEAR_LINES:
            outline = yield from self.run_shell(f"grep -nE '^ *(async def|def|class) ' {shlex.quote(path)}")
            start_line = _last_line_before(re.findall(r"^(\d+):", outline, re.MULTILINE), edit) or start_line
        page: int | None = start_line
        while not self.knowledge.has_read(path, edit):
            if page is None or page > edit.last_line:
                raise CannotDemonstrate("the agent's tools do not show the lines to change")
            page = yield from self._read_page(path, text, page)

    def list_down_to(self, path: str) -> Turns[None]:
        """List folders until the path's name has been shown."""
        parts = path.split("/")
        prefixes = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        for depth, name in enumerate(parts):
            if any(self.knowledge.has_path(prefix) for prefix in prefixes[depth:]):
                continue
            folder = "/".join(parts[:depth])
            command = ["ls"]
            if name.startswith("."):
                command.append("-A")
            if folder:
                command.append(folder)
            listing = yield from self.run_shell(shlex.join(command))
            self.knowledge.add_listing(folder, listing)
            if not self.knowledge.has_path(prefixes[depth]):
                raise CannotDemonstrate("no listing shows the file to change")

    def _search_from_prompt(
        self, path: str, text: str, definitions: list[Definition], edit: TextEdit
    ) -> Turns[int | None]:
        """Search for a name in the prompt that the file has. Returns the last line before the edit that this shows."""
        words = set(_CODE_WORD.findall(self.knowledge.prompt)) - set(keyword.kwlist)
        enclosing = enclosing_definitions(definitions, edit.first_line, edit.last_line)
        lines = text.split("\n")
        if enclosing:
            named = [
                definition for definition in definitions if definition.keyword == "def" and definition.name in words
            ]
            for caller in named:
                body = "\n".join(lines[caller.first_line - 1 : caller.last_line])
                if enclosing[0].name in re.findall(r"\w+", body):
                    yield from self._read_caller(path, text, caller, callee_name=enclosing[0].name)
                    return None
        for definition in enclosing:
            if definition.name in words:
                return (yield from self._search(f"{definition.keyword} {definition.name}", path, edit))
        for line in reversed(lines[: edit.first_line]):
            if shared := words.intersection(re.findall(r"\w+", line)):
                longest = max(sorted(shared), key=len)
                return (yield from self._search(longest, path, edit))
        return None

    def _read_caller(self, path: str, text: str, caller: Definition, callee_name: str) -> Turns[None]:
        """Find a function, and read it until it has shown the name of the one that it calls."""
        result = yield from self.run_shell(_grep_command(f"def {caller.name}", in_python=True))
        page = caller.first_line if str(caller.first_line) in _matching_lines(result, path) else None
        while page and page <= caller.last_line and not self.knowledge.has_word(callee_name):
            page = yield from self._read_page(path, text, page)

    def _search(self, pattern: str, path: str, edit: TextEdit) -> Turns[int | None]:
        """Search the repository, and return the last matching line of the file before the edit."""
        result = yield from self.run_shell(_grep_command(pattern, in_python=path.endswith(".py")))
        return _last_line_before(_matching_lines(result, path), edit)

    def _read_page(self, path: str, text: str, first_line: int) -> Turns[int | None]:
        """Read one page of a file, and return the line at which the next one begins."""
        result = yield ExpertTurn(self.tools.read(path, first_line))
        next_page = self.tools.next_page(result)
        past_last_line = text.count("\n") + 2
        self.knowledge.add_page(path, range(first_line, next_page or past_last_line), result)
        return next_page


def _grep_command(pattern: str, in_python: bool) -> str:
    """Return the command for a search. Only one for a definition has so few matches that it needs no limit."""
    command = f'grep -rnIw "{pattern}"'
    is_definition = in_python and " " in pattern
    return command if is_definition else f"{command} | head -n 30"


def _matching_lines(result: str, path: str) -> list[str]:
    """Return the line numbers that a search shows in the file."""
    return re.findall(rf"^(?:\./)?{re.escape(path)}:(\d+):", result, re.MULTILINE)


def _last_line_before(numbers: list[str], edit: TextEdit) -> int | None:
    return max((line for line in map(int, numbers) if line <= edit.first_line), default=None)
