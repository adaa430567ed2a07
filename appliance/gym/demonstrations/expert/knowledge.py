"""The expert's turns, and its record of what the episode has shown it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from appliance.gateway.messages import ChatMessage
from appliance.gym.demonstrations.expert.edits import TextEdit

_T = TypeVar("_T")


@dataclass(frozen=True)
class ExpertTurn:
    """One reply of the expert, and whether a model is to be trained on it."""

    reply: ChatMessage
    trained: bool = True
    """It is False for a mistake that is made on purpose, to show how to recover from it."""


Turns = Generator[ExpertTurn, str, _T]
"""A part of an episode. It yields each reply, and is sent the tool's result."""


class CannotDemonstrate(Exception):
    """The gold patch cannot be reached with these tools, or within this budget. The text says why."""


class EpisodeKnowledge:
    """What an episode has shown so far: the prompt and every tool result.

    Each name, path and line number that the expert uses must come from here.
    """

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self._seen_text = prompt
        self._listed_paths: set[str] = set()
        self._read_text: dict[str, str] = defaultdict(str)
        self._read_lines: dict[str, set[int]] = defaultdict(set)

    def add_result(self, result: str) -> None:
        self._seen_text += f"\n{result}"

    def add_listing(self, folder: str, result: str) -> None:
        self._listed_paths.update(posixpath.join(folder, name) for name in result.split("\n"))

    def add_page(self, path: str, lines: range, result: str) -> None:
        self.add_result(result)
        self._read_text[path] += f"\n{result}"
        self._read_lines[path].update(lines)

    def add_edit(self, path: str, edit: TextEdit) -> None:
        """Record an edit. The lines after it move, and the expert knows those that it has written."""
        growth = edit.new.count("\n") - edit.old.count("\n")
        moved = {line + growth if line > edit.last_line else line for line in self._read_lines[path]}
        self._read_lines[path] = moved | set(range(edit.first_line, edit.last_line + growth + 1))
        self._read_text[path] += f"\n{edit.new}"

    def has_word(self, word: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self._seen_text))

    def has_path(self, path: str) -> bool:
        """Whether the path was listed, or shown in full from the top of the repository."""
        # A name without a dot could be any word, so it counts only as a folder.
        suffix = r"(?![\w-])" if "." in path else "/"
        pattern = rf"(?<![\w./-])(\./)?{re.escape(path)}{suffix}"
        return path in self._listed_paths or bool(re.search(pattern, self._seen_text))

    def has_read(self, path: str, edit: TextEdit) -> bool:
        """Whether the edit's lines were shown. Their text is looked for too, since a tool may clip what it shows."""
        in_view = self._read_lines[path].issuperset(range(edit.first_line, edit.last_line + 1))
        return in_view and all(line.rstrip() in self._read_text[path] for line in edit.old.split("\n"))
