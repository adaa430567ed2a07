"""The type of the progress callback."""

from typing import Protocol


class Progress(Protocol):
    """The callback through which a set-up step says what it is doing. It may raise, to cancel the step."""

    def __call__(self, detail: str, done: int = 0, total: int = 0) -> None:
        """Report the current activity. `done` and `total` are bytes, and a `total` of 0 means unknown."""
