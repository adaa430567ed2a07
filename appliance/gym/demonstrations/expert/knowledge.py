"""The expert's moves, and its record of what the episode has shown it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from appliance.gateway.messages import ChatMessage
from appliance.gym.demonstrations.expert.edits import Edit

_T = TypeVar("_T")


@dataclass(frozen=True)
class Move:
    reply: ChatMessage
    learnt: bool = True
    """False for a mistake that is made on purpose, to show how to recover from it."""


Moves = Generator[Move, str, _T]
"""A part of an episode. It yields each reply, and is sent the tool's result."""


class CannotDemonstrate(Exception):
    """The gold patch cannot be reached with these tools, or within this budget. The text says why."""


class Knowledge:
    """The prompt and every result so far. Each name, path and line number that the expert uses must come from here."""

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self._text = prompt
        self._listed: set[str] = set()
        self._read_text: dict[str, str] = defaultdict(str)
        self._read_lines: dict[str, set[int]] = defaultdict(set)

    def add(self, result: str) -> None:
        self._text += f"\n{result}"

    def add_listing(self, folder: str, result: str) -> None:
        self._listed.update(posixpath.join(folder, name) for name in result.split("\n"))

    def add_page(self, path: str, lines: range, result: str) -> None:
        self.add(result)
        self._read_text[path] += f"\n{result}"
        self._read_lines[path].update(lines)

    def add_edit(self, path: str, edit: Edit) -> None:
        """The lines after it move, and the expert knows those that it has written."""
        growth = edit.new.count("\n") - edit.old.count("\n")
        moved = {line + growth if line > edit.last_line else line for line in self._read_lines[path]}
        self._read_lines[path] = moved | set(range(edit.first_line, edit.last_line + growth + 1))
        self._read_text[path] += f"\n{edit.new}"

    def has_word(self, word: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self._text))

    def has_path(self, path: str) -> bool:
        """Whether it was listed, or shown from the top of the repository on."""
        written = rf"(?<![\w./-])(\./)?{re.escape(path)}" + ("(?![\\w-])" if "." in path else "/")
        return path in self._listed or bool(re.search(written, self._text))

    def has_read(self, path: str, edit: Edit) -> bool:
        """The text is looked for too, since a tool may clip what it shows."""
        in_view = self._read_lines[path].issuperset(range(edit.first_line, edit.last_line + 1))
        return in_view and all(line.rstrip() in self._read_text[path] for line in edit.old.split("\n"))
