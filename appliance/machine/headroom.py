"""Holds new sandboxes back while the machine has no memory or no cores to spare. Running ones are never touched."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from appliance.machine.limits import cgroup_memory

_SPARE_MEMORY = 0.08
_RUNNABLE_ON_A_CORE = 4
_POLL_SECONDS = 0.02
_BUSY_SECONDS = 0.2
"""The time between two starts while the cores are overloaded."""
_FULL_SECONDS = 60
"""The time between two starts while memory is short."""
_ALL_CORES = os.cpu_count() or 1
"""The kernel counts the runnable threads of the whole machine, also in a container."""


class Headroom:
    """Back-pressure on the opening of sandboxes. It counts those that are open, so a runtime has only one."""

    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._open = 0
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait until a sandbox may start, and count it as open during the block.

        A shortage only spaces the starts out and never stops them, since other programs may be its cause.
        """
        async with self._starting:
            # One start in each round of the event loop, which waits while a process is spawned.
            await asyncio.sleep(0)
            began = time.monotonic()
            while time.monotonic() - began < self._seconds_between_starts():
                await asyncio.sleep(_POLL_SECONDS)
            self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def _seconds_between_starts(self) -> float:
        if self._open and free_memory_share() < _SPARE_MEMORY:
            return _FULL_SECONDS
        if self._open >= 2 * self._cpus and runnable() > _RUNNABLE_ON_A_CORE * _ALL_CORES:
            return _BUSY_SECONDS
        return 0


def memory_pools() -> list[tuple[int, int]]:
    """The free and total bytes of the machine, and of each control group that limits us. Cached files are free."""
    memory = psutil.virtual_memory()
    limited = [(free, total) for free, total in cgroup_memory() if 0 < total < memory.total]
    return [(memory.available, memory.total), *limited]


def free_memory_share() -> float:
    return min(free / total for free, total in memory_pools())


def idle_cores() -> float:
    """The idle cores of the whole machine. Load counts if it goes on now and has for a minute, except the caller's."""
    load = min(os.getloadavg()[0], runnable() - 1, _ALL_CORES)
    return _ALL_CORES - max(0, load)


def runnable() -> int:
    """The number of threads that are running or waiting for a core, or 0 if that is unknown."""
    with suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return 0
