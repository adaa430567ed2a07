"""Exclusive locks between coroutines and processes. The kernel releases them when their holder dies."""

import asyncio
import fcntl
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from appliance.errors import InfraError

_POLL_SECONDS = 0.05
# The holder may be downloading gigabytes over a slow line.
_PATIENCE_HOURS = 6


@contextmanager
def held_if_free(path: Path) -> Iterator[int | None]:
    """Yield the lock's file descriptor, or None if another holds it. The file goes with the lock."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not _take(descriptor, path):
            yield None
            return
        try:
            yield descriptor
        finally:
            path.unlink(missing_ok=True)
    finally:
        os.close(descriptor)


@asynccontextmanager
async def held(path: Path, waiting_for: str, say: Callable[[str], None]) -> AsyncIterator[int]:
    deadline, said = time.monotonic() + _PATIENCE_HOURS * 3600, False
    while time.monotonic() < deadline:
        with held_if_free(path) as descriptor:
            if descriptor is not None:
                yield descriptor
                return
        if not said:
            say(f"Waiting for {waiting_for}")
            said = True
        await asyncio.sleep(_POLL_SECONDS)
    raise InfraError(f"Waited {_PATIENCE_HOURS} hours for {waiting_for} (lock {path}).")


def _take(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file after we opened it.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
