"""The expert's moves, and its record of what the episode has shown it."""

import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from appliance.gateway.messages import Entry

_T = TypeVar("_T")


@dataclass(frozen=True)
class Move:
    reply: Entry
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
        self._read: dict[str, str] = {}

    def add(self, result: str, of_file: str = "") -> None:
        self._text += f"\n{result}"
        if of_file:
            self._read[of_file] = f"{self._read.get(of_file, '')}\n{result}"

    def has_word(self, word: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self._text))

    def has_read(self, path: str, text: str) -> bool:
        return path in self._read and all(line.rstrip() in self._read[path] for line in text.split("\n"))
