"""Writes the pulse, by which viewers know that the supervisor is alive and what each episode is doing."""

import asyncio
import shutil
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from appliance.gateway.clients.engine import EngineClient
from appliance.rollout.episode import RunningEpisode
from appliance.store.damage import StoreError
from appliance.store.folder import RunFolder
from appliance.store.heartbeat import EpisodeStatus, Heartbeat
from appliance.store.writer import Writer
from appliance.supervisor.time_limit import TimeLimit

_SHORTEST_HISTORY, _LONGEST_HISTORY = 600, 3 * 3600
_COMMAND_LENGTH = 300


class HeartbeatWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._engine: EngineClient | None = None
        self._running: Mapping[int, RunningEpisode] = {}
        self._folder = folder
        self._free: deque[tuple[float, int]] = deque(maxlen=_LONGEST_HISTORY)

    def watch(self, engine: EngineClient, running: Mapping[int, RunningEpisode]) -> None:
        """Report on this engine and these episodes from now on."""
        self._engine = engine
        self._running = running

    def pulse(self) -> Heartbeat:
        now, free = time.time(), shutil.disk_usage(self._folder.path).free
        if not self._engine:
            return Heartbeat(now, free_bytes=free)
        # Set-up's downloads say nothing of what training will take.
        self._free.append((now, free))
        then, before = self._free[0]
        rate = (before - free) / (now - then) if now - then >= _SHORTEST_HISTORY else None
        episodes = {key: _doing(running) for key, running in self._running.items()}
        return Heartbeat(now, self._engine.requests, self._engine.held, free, rate, episodes)


@asynccontextmanager
async def write_heartbeats(folder: RunFolder, store: Writer, time_limit: TimeLimit) -> AsyncIterator[HeartbeatWriter]:
    async def beat() -> None:
        while True:
            # A full disk is for the run itself to report.
            with suppress(OSError, StoreError):
                store.set(pulse=heart.pulse().encoded(), seconds_used=time_limit.used)
            await asyncio.sleep(1)

    heart, work = HeartbeatWriter(folder), asyncio.create_task(beat())
    try:
        yield heart
    finally:
        work.cancel()


def _doing(running: RunningEpisode) -> EpisodeStatus:
    sandbox, sampling = running.sandbox, running.session.under_way > 0
    if not sandbox:
        return EpisodeStatus(None, "", sampling)
    return EpisodeStatus(sandbox.channel.pid, sandbox.current_command[:_COMMAND_LENGTH], sampling)
