"""The folder of a job that goes on where it stopped: a run, an evaluation, a gym build, a fine-tune or a search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from appliance.errors import UserError
from appliance.utils.locks import try_lock


@dataclass(frozen=True)
class ResumableFolder:
    """A job's folder. One process works in it at a time, and only under the conditions that the job began with."""

    path: Path
    title: str
    """The job as the subject of a sentence, such as `The evaluation base`."""

    @contextmanager
    def claim(self, wait_seconds: float = 0, fix: str = "Wait for it to end.") -> Iterator[IO[str]]:
        """Create and lock the folder. Yields the lock file, which a child process may inherit."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "lock").open("a") as lock:
            if not try_lock(lock, wait_seconds):
                raise UserError(f"{self.title} is already running.", fix)
            yield lock

    def refuse_changes(self, changed: Sequence[str], fix: str) -> None:
        """Raise if any of the job's conditions have `changed`, since old and new work would then be mixed."""
        if changed:
            raise UserError(f"{self.title} began under other conditions: {', '.join(changed)}.", fix)
