"""The clock that times episodes. It stands still while their run is paused."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Clock:
    """A monotonic clock that can be frozen, with time-outs that do not run out meanwhile."""

    def __init__(self) -> None:
        self._running = asyncio.Event()
        self._running.set()
        self._frozen_at = 0.0
        self._frozen_seconds = 0.0
        self._deadlines: dict[asyncio.Timeout, float] = {}

    @property
    def frozen(self) -> bool:
        return not self._running.is_set()

    def now(self) -> float:
        return (self._frozen_at if self.frozen else time.monotonic()) - self._frozen_seconds

    def freeze(self) -> None:
        if not self.frozen:
            self._frozen_at = time.monotonic()
            self._running.clear()
            self._reschedule(*self._deadlines)

    def unfreeze(self) -> None:
        if self.frozen:
            self._frozen_seconds += time.monotonic() - self._frozen_at
            self._running.set()
            self._reschedule(*self._deadlines)

    async def wait_until_running(self) -> None:
        """Wait until the clock is not frozen."""
        while self.frozen:
            await self._running.wait()

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Limit the block's time as `asyncio.timeout` does, but on this clock."""
        async with asyncio.timeout(None) as timeout:
            self._deadlines[timeout] = self.now() + seconds
            self._reschedule(timeout)
            try:
                yield timeout
            finally:
                del self._deadlines[timeout]

    def _reschedule(self, *timeouts: asyncio.Timeout) -> None:
        for timeout in timeouts:
            if not timeout.expired():
                seconds_left = self._deadlines[timeout] - self.now()
                timeout.reschedule(None if self.frozen else asyncio.get_running_loop().time() + seconds_left)
