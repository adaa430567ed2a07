"""The image store's locks, between coroutines and processes. The kernel releases them when their holder dies.

Unlike those of `appliance.utils.locks`, they wait without blocking the event loop, and leave no file behind.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from appliance.errors import InfraError
from appliance.utils.locks import try_lock

_POLL_SECONDS = 0.05
# The holder may be downloading gigabytes over a slow line.
_WAIT_HOURS = 6


@contextmanager
def hold_lock_if_free(path: Path) -> Iterator[int | None]:
    """Yield the lock's file descriptor, or None if another holds it. The file is removed with the lock."""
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
async def hold_lock(path: Path, waiting_for: str, report: Callable[[str], None]) -> AsyncIterator[int]:
    """Wait for the lock and yield its file descriptor. If there is a wait, `report` is told once."""
    deadline = time.monotonic() + _WAIT_HOURS * 3600
    reported = False
    while time.monotonic() < deadline:
        with hold_lock_if_free(path) as descriptor:
            if descriptor is not None:
                yield descriptor
                return
        if not reported:
            report(f"Waiting for {waiting_for}")
            reported = True
        await asyncio.sleep(_POLL_SECONDS)
    raise InfraError(f"Waited {_WAIT_HOURS} hours for {waiting_for} (lock {path}).")


def _take(descriptor: int, path: Path) -> bool:
    if not try_lock(descriptor):
        return False
    try:
        # The last holder may have removed the file after we opened it.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
