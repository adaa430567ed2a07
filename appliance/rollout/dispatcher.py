"""The one way in which groups of episodes are played, for training and for evaluation alike."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from appliance.records import Group, Task

RunEpisode = Callable[[Group, int, float], Awaitable[None]]
"""Fills one place of a group, at a temperature."""


class Dispatcher:
    """Plays groups with at most `concurrency` episodes at once, in the order in which they were asked for.

    Each episode runs within `reserve_sandbox`, so that its sandbox can be opened while it waits for a slot.
    """

    def __init__(
        self,
        run_episode: RunEpisode,
        concurrency: int,
        reserve_sandbox: Callable[[Task], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._run_episode = run_episode
        self._reserve_sandbox = reserve_sandbox
        self._slots = asyncio.Semaphore(concurrency)

    async def wait_for_slot(self) -> None:
        """Return once a new episode could start at once."""
        async with self._slots:
            pass

    async def play_group(
        self, group: Group, rollouts: Iterable[int], temperature: float, queued: asyncio.Event | None = None
    ) -> None:
        """Play these places of `group`. `queued` is set once all of them are in line for a slot."""
        async with asyncio.TaskGroup() as episodes:
            for rollout in rollouts:
                episodes.create_task(self._play(group, rollout, temperature))
            if queued:
                asyncio.get_running_loop().call_soon(queued.set)

    async def _play(self, group: Group, rollout: int, temperature: float) -> None:
        with self._reserve_sandbox(group.task):
            async with self._slots:
                await self._run_episode(group, rollout, temperature)
