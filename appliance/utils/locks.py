"""Exclusive file locks between processes. The kernel releases a lock when its holder dies."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from appliance.errors import InfraError

_POLL_SECONDS = 0.1


def try_lock(file: IO[Any] | int, wait_seconds: float = 0) -> bool:
    """Lock an open file, and return whether that worked within `wait_seconds`."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        else:
            return True


@contextmanager
def file_lock(path: Path, waiting_for: str, seconds: float = 3600) -> Iterator[None]:
    """Hold the lock file `path` during the block, after waiting up to `seconds` for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        if not try_lock(file, seconds):
            raise InfraError(f"Waited {seconds:g} s for {waiting_for} (lock {path}).")
        yield
