"""Keeps episodes running whatever the trainer is doing, and hands out batches of finished groups.

A group that begins at policy version v must be trained by step v + max_staleness + 1, its deadline. No more groups
begin than those steps can take. A batch is the finished groups with the earliest deadlines, and it waits only if
taking it would leave some other group without a step. So a slow episode holds up nothing until its bound is near,
and a finished group is never thrown away.

A group with equal rewards may give up its place to a new one. It is then spare, and joins the next step's history.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

from appliance.errors import EngineError, InfraError
from appliance.recipe.schema import TrainConfig
from appliance.records import Group, Task
from appliance.rollout.advantages import assign_advantages
from appliance.rollout.dispatcher import Dispatcher
from appliance.rollout.episode import group_failure
from appliance.store.writer import Writer


class Scheduler:
    def __init__(
        self,
        train: TrainConfig,
        feed: AsyncIterator[tuple[int, Task]],
        dispatcher: Dispatcher,
        store: Writer,
        step: int,
        ready: list[Group],
        finished: Callable[[Group], None] = lambda _: None,
    ) -> None:
        self._train = train
        self._feed = feed
        self._dispatcher = dispatcher
        self._store = store
        self._version = self._taken = step
        self._ready, self._spare = split_filtered(ready, step, train)
        self._finished = finished
        self._again: list[tuple[int, Task]] = []
        self._failed: set[tuple[int, str]] = set()
        self._running: dict[Group, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._room = asyncio.Event()
        self._broken_in_a_row = 0
        self._last_broken: Group | None = None
        self._one_worked = bool(ready)

    def now_at(self, version: int) -> None:
        self._version = version
        self._room.set()

    async def admit(self) -> None:
        """Begin groups for as long as this runs. Cancelling it cancels them."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                while not self._has_room():
                    self._room.clear()
                    await self._room.wait()
                epoch, task = self._again.pop(0) if self._again else await anext(self._feed)
                # Waiting for a slot first means that the group begins on the newest weights.
                await self._dispatcher.wait_for_slot()
                group = self._store.begin_group("train", task, epoch, self._version)
                self._running[group] = tasks.create_task(self._finish(group, queued := asyncio.Event()))
                await queued.wait()

    async def next_batch(self) -> list[Group]:
        """Bounded by the time limits of the episodes that it waits for."""
        while (chosen := self._choose()) is None:
            if self._halted() and not self._running:
                raise self._failure(f"Every episode of the last {self._broken_in_a_row} groups failed.")
            self._changed.clear()
            await self._changed.wait()
        if not self._one_worked and not self._running:
            raise self._failure("Every episode failed.")
        self._ready = [group for group in self._ready if group not in chosen]
        self._taken += 1
        return chosen

    def replace(self, batch: list[Group]) -> None:
        """Make the last batch spare, and play another for the same step."""
        self._spare += batch
        self._taken -= 1
        self._room.set()

    def take_spare(self) -> list[Group]:
        spare, self._spare = self._spare, []
        return spare

    async def _finish(self, group: Group, queued: asyncio.Event) -> None:
        with suppress(asyncio.CancelledError):
            await self._dispatcher.play_group(group, range(self._train.group_size), self._train.temperature, queued)
            del self._running[group]
            if failure := group_failure(group):
                self._note_failure(group, failure)
            elif group.scored:
                self._broken_in_a_row, self._one_worked = 0, True
            assign_advantages(group, self._train)
            self._store.end_group(group, "ready" if group.scored else "failed" if failure else "cancelled")
            if group.scored:
                self._finished(group)
                refill = not (group.mixed or failure) and len(self._spare) < self._train.refill
                (self._spare if refill else self._ready).append(group)
            self._changed.set()
            self._room.set()
        queued.set()

    def _note_failure(self, group: Group, failure: str) -> None:
        """A task that got no reward at all has one more chance in its epoch."""
        self._last_broken = group
        self._store.alert("task", f"Every episode failed on {group.task.id}: {failure}")
        if group.scored or (group.epoch, group.task.id) not in self._failed:
            self._broken_in_a_row += 1
            if not group.scored:
                self._failed.add((group.epoch, group.task.id))
                self._again.append((group.epoch, group.task))

    def _has_room(self) -> bool:
        last_step = min(self._version + self._train.max_staleness + 1, self._train.steps)
        places = (last_step - self._taken) * self._train.groups
        return len(self._ready) + len(self._running) < places and not self._halted()

    def _halted(self) -> bool:
        """Broken tasks fail fast and good ones take long, so the groups that still run get to prove otherwise."""
        return self._broken_in_a_row >= max(8, self._train.groups)

    def _choose(self) -> list[Group] | None:
        by_deadline = sorted(self._ready, key=lambda group: (group.version, group.id))
        chosen, rest = by_deadline[: self._train.groups], by_deadline[self._train.groups :]
        if len(chosen) < self._train.groups or (not self._one_worked and self._running):
            return None
        while not meets_deadlines([*rest, *self._running], self._taken + 1, self._train):
            if not self._train.drop_stale:
                return None
            late = min(self._running, key=lambda group: (group.version, group.id))
            self._running.pop(late).cancel()
            self._store.end_group(late, "dropped")
            self._room.set()
        return chosen

    def _failure(self, headline: str) -> InfraError:
        assert self._last_broken
        return all_failed_error(headline, self._last_broken)


def all_failed_error(headline: str, last: Group) -> InfraError:
    """An `EngineError` if the engine is to blame, since a new trainer brings a new one."""
    kind = EngineError if last.episodes[-1].error_class == EngineError.__name__ else InfraError
    return kind(f"{headline} The last cause, on {last.task.id}: {group_failure(last)}")


def split_filtered(ready: Sequence[Group], taken: int, train: TrainConfig) -> tuple[list[Group], list[Group]]:
    """The groups that keep a place, and those that are spare again, of what a stopped run had finished."""
    kept, spare = list(ready), list[Group]()
    for group in ready:
        if not group.mixed and (len(spare) < train.refill or not meets_deadlines(kept, taken, train)):
            kept.remove(group)
            spare.append(group)
    return kept, spare


def meets_deadlines(groups: Sequence[Group], taken: int, train: TrainConfig) -> bool:
    """Whether the steps after `taken` have a place for each group before its deadline."""
    deadlines = sorted(group.version + train.max_staleness + 1 for group in groups)
    return all(count <= (deadline - taken) * train.groups for count, deadline in enumerate(deadlines, 1))
