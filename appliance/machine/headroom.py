"""Holds new sandboxes back while the machine has no memory or no cores to spare. Running ones are never touched."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

_SPARE_MEMORY = 0.08
_RUNNABLE_ON_A_CORE = 4
_LOOK_SECONDS, _BUSY_SECONDS, _FULL_SECONDS = 0.02, 0.2, 60
_ALL_CORES = os.cpu_count() or 1
"""The kernel counts the runnable threads of the whole machine, also in a container."""


class Headroom:
    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._open = 0
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """A shortage only spaces the starts out, since its cause may be someone else's."""
        async with self._turn:
            # One start in each round of the event loop, which waits while a process is spawned.
            await asyncio.sleep(0)
            began = time.monotonic()
            while time.monotonic() - began < self._spacing():
                await asyncio.sleep(_LOOK_SECONDS)
            self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def _spacing(self) -> float:
        if self._open and free_memory_share() < _SPARE_MEMORY:
            return _FULL_SECONDS
        return _BUSY_SECONDS * (self._open >= 2 * self._cpus and runnable() > _RUNNABLE_ON_A_CORE * _ALL_CORES)


def memory_pools() -> list[tuple[int, int]]:
    """Free bytes and all bytes: the machine's, and those of a container's own limit. Cached files count as free."""
    memory = psutil.virtual_memory()
    pools = [(memory.available, memory.total)]
    with suppress(OSError, ValueError, KeyError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = dict(map(str.split, Path("/sys/fs/cgroup/memory.stat").read_text().splitlines()))
        pools.append((limit - int(used["anon"]) - int(used["shmem"]), limit))
    return pools


def free_memory_share() -> float:
    return min(free / total for free, total in memory_pools())


def idle_cores() -> float:
    """Of the whole machine. Work counts if it goes on now and has for the last minute, but not the caller's own."""
    return _ALL_CORES - max(0, min(os.getloadavg()[0], runnable() - 1, _ALL_CORES))


def runnable() -> int:
    with suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return 0
