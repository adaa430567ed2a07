"""How a set-up step says what it is doing."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, detail: str, done: int = 0, total: int = 0) -> None:
        """Report the current activity. `done` and `total` are bytes, and a `total` of 0 means unknown."""
