"""The time that episodes are given, which stands still while their run is paused."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Clock:
    def __init__(self) -> None:
        self._going = asyncio.Event()
        self._going.set()
        self._frozen_at = self._lost = 0.0
        self._due: dict[asyncio.Timeout, float] = {}

    @property
    def frozen(self) -> bool:
        return not self._going.is_set()

    def now(self) -> float:
        return (self._frozen_at if self.frozen else time.monotonic()) - self._lost

    def freeze(self) -> None:
        if not self.frozen:
            self._frozen_at = time.monotonic()
            self._going.clear()
            self._schedule(*self._due)

    def thaw(self) -> None:
        if self.frozen:
            self._lost += time.monotonic() - self._frozen_at
            self._going.set()
            self._schedule(*self._due)

    async def going(self) -> None:
        while self.frozen:
            await self._going.wait()

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """As `asyncio.timeout`, on this clock."""
        async with asyncio.timeout(None) as limit:
            self._due[limit] = self.now() + seconds
            self._schedule(limit)
            try:
                yield limit
            finally:
                del self._due[limit]

    def _schedule(self, *limits: asyncio.Timeout) -> None:
        for limit in limits:
            if not limit.expired():
                left = self._due[limit] - self.now()
                limit.reschedule(None if self.frozen else asyncio.get_running_loop().time() + left)
