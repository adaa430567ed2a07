"""The pool of a run that makes its own tasks: which tasks it has, and which to play next.

Of four draws, two replay a task whose last group had both solved and failed episodes, one takes a new task, and one
follows the epochs through the source's tasks. A draw with nothing to take falls to the next kind, so none ever waits.
While new tasks give fewer mixed groups than the epochs do, they get fewer draws in the same proportion.

A source's task whose group was all solved, or all failed, retires for an epoch, and for longer each time that repeats.
It is never for good, since one group proves little and the policy changes. Were only the solved ones to retire, the
epochs would end up with the tasks that cannot be solved.
"""

import itertools
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

from appliance.records import Group, Task
from appliance.rollout.task_queue import AdmissionQueue
from appliance.rollout.task_sampler import REDRAWN
from appliance.store.made_tasks import GroupOutcome, MadeTask, group_outcomes, made_row
from appliance.store.queries import Queries
from appliance.tasks.made import task_in_environment

NEW = -2
"""The epoch number of a made task's first group."""
_MOST_REPLAYS = 3
"""How often a task is replayed in a row. After that, the model would learn it by heart."""
_STEPS_OF_REPLAYS = 4
"""The tasks that wait for a replay are the newest, and at most so many steps' worth."""
_LONGEST_PAUSE = 15
_RECENT_GROUPS = 256
"""New tasks are compared with the epochs' over so many groups, not counting replays."""


class _Return(NamedTuple):
    """The epoch in which a task comes again, how many it sits out until then, and its last group's pass rate."""

    epoch: int
    pause: int
    rate: float


class TaskPool(Mapping[str, Task]):
    """The source's training tasks and the made ones, by their ids. Only the ids stay in memory."""

    def __init__(self, source: Mapping[str, Task], store: Queries, made: Iterable[MadeTask] = ()) -> None:
        self._source = source
        self._store = store
        self.parents = {task.id: task.parent for task in made}
        """For each made task, the source's task in whose environment it runs."""

    def __getitem__(self, task_id: str) -> Task:
        if task_id in self._source:
            return self._source[task_id]
        parent = self._source[self.parents[task_id]]
        return task_in_environment(made_row(self._store, task_id), parent)

    def __contains__(self, task_id: object) -> bool:
        return task_id in self._source or task_id in self.parents

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._source, self.parents)

    def __len__(self) -> int:
        return len(self._source) + len(self.parents)


class PoolSampler:
    """Draws from a `TaskPool`. All that it knows follows from the store, so a resume goes on in the same way."""

    def __init__(self, pool: TaskPool, queue: AdmissionQueue, groups: int) -> None:
        self._pool = pool
        self._queue = queue
        self._most_waiting = _STEPS_OF_REPLAYS * groups
        self._new: dict[str, None] = {}
        self._mixed: dict[str, float] = {}
        """The weight of each task that waits for a replay, the oldest first."""
        self._replays: Counter[str] = Counter()
        self._returns: dict[str, _Return] = {}
        self._recent: deque[GroupOutcome] = deque(maxlen=_RECENT_GROUPS)
        self._epoch = 0
        """The latest epoch of which a group has ended."""

    def restore(self, store: Queries, used: Iterable[tuple[int, str]]) -> None:
        """Take up the history of a store that has been rewound. `used` are the draws that need no new group."""
        self._mixed.clear()
        self._replays.clear()
        self._returns.clear()
        self._recent.clear()
        self._epoch = 0
        for outcome in group_outcomes(store):
            if outcome.task in self._pool:
                self._record(outcome)
        played = {task_id for epoch, task_id in used if epoch == NEW}
        self._new = {task_id: None for task_id in self._pool.parents if task_id not in played}
        for task in map(self._pool.__getitem__, (*self._new, *self._mixed)):
            self._queue.images.expect(task)
            self._queue.check_ahead([task])

    def add(self, task: MadeTask) -> None:
        """Take in a task that has been made and stored."""
        self._pool.parents[task.id] = task.parent
        self._new[task.id] = None
        self._queue.check_ahead([self._pool[task.id]])

    def unplayed(self) -> int:
        """Count the made tasks that wait for their first group."""
        return len(self._new.keys() - self._queue.excluded)

    def record_group(self, group: Group) -> None:
        solved = sum((episode.reward or 0) >= 1 for episode in group.scored)
        if evicted := self._record(GroupOutcome(group.task.id, group.epoch, solved, len(group.scored))):
            self._queue.images.done_with(self._pool[evicted])

    def _record(self, outcome: GroupOutcome) -> str | None:
        """Take in a group's outcome. Returns the id of the task, if any, that no longer waits for a replay."""
        task_id = outcome.task
        self._mixed.pop(task_id, None)
        if task_id not in self._pool.parents:
            self._retire(outcome)
        if outcome.epoch != REDRAWN:
            self._recent.append(outcome)
        replays = self._replays.pop(task_id, 0) + 1 if outcome.epoch == REDRAWN else 0
        rate = outcome.solved / outcome.scored
        if 0 < rate < 1 and replays < _MOST_REPLAYS:
            self._replays[task_id] = replays
            self._mixed[task_id] = rate * (1 - rate)
        if len(self._mixed) <= self._most_waiting:
            return None
        oldest = next(iter(self._mixed))
        del self._mixed[oldest]
        return oldest

    def _retire(self, outcome: GroupOutcome) -> None:
        """Set the epoch in which a source's task comes again. A mixed group gives the next one."""
        epoch = outcome.epoch if outcome.epoch >= 0 else self._epoch
        self._epoch = max(self._epoch, epoch)
        rate = outcome.solved / outcome.scored
        last = self._returns.get(outcome.task)
        last_pause = last.pause if last and last.rate == rate else 0
        pause = 0 if 0 < rate < 1 else min(2 * last_pause + 1, _LONGEST_PAUSE)
        self._returns[outcome.task] = _Return(epoch + 1 + pause, pause, rate)

    def _is_due(self, epoch: int, task: Task) -> bool:
        return task.id not in self._returns or epoch >= self._returns[task.id].epoch

    def without_retired(self, order: Iterator[tuple[int, Task]], epoch_size: int) -> Iterator[tuple[int, Task]]:
        """Yield the epochs' tasks but for the retired ones. One comes back early if an epoch has nothing else."""
        unplayable = 0
        for epoch, task in order:
            may_pass = self._queue.may_pass(task)
            # Any stretch of two epochs holds every task.
            if unplayable >= 2 * epoch_size and may_pass and not self._is_due(epoch, task):
                self._returns[task.id] = self._returns[task.id]._replace(epoch=epoch)
            is_due = self._is_due(epoch, task)
            # A resume goes through the earlier epochs again, in which only the retired tasks are left.
            if epoch >= self._epoch:
                unplayable = 0 if is_due and may_pass else unplayable + 1
            if is_due:
                yield epoch, task

    async def draws(self, epochs: AsyncIterator[tuple[int, Task]], seed: str) -> AsyncGenerator[tuple[int, Task]]:
        """Yield an epoch number and a task for each new group. `epochs` has the source's admitted tasks."""
        random = Random(seed)
        while True:
            yield self._replay(random) or self._first_play(random) or await self._from_epochs(epochs)
            yield self._first_play(random) or await self._from_epochs(epochs)
            yield self._replay(random) or self._first_play(random) or await self._from_epochs(epochs)
            yield await self._from_epochs(epochs)

    async def _from_epochs(self, epochs: AsyncIterator[tuple[int, Task]]) -> tuple[int, Task]:
        """Return the next task of the epochs. One may have retired since the queue took it in."""
        while True:
            epoch, task = await anext(epochs)
            if self._is_due(epoch, task):
                return epoch, task
            self._queue.images.done_with(task)

    def _replay(self, random: Random) -> tuple[int, Task] | None:
        untried = dict(self._mixed)
        while untried:
            (task_id,) = random.choices(list(untried), list(untried.values()))
            del untried[task_id]
            task = self._pool[task_id]
            if self._queue.is_ready(task):
                # It is not drawn again until it has new rewards.
                del self._mixed[task_id]
                return REDRAWN, task
        return None

    def _chance_of_a_new_task(self) -> float:
        """Return how often new tasks have been mixed lately, relative to the epochs' tasks."""
        new = [outcome for outcome in self._recent if outcome.epoch == NEW]
        from_epochs = [outcome for outcome in self._recent if outcome.epoch != NEW]
        return _mixed_share(new) / _mixed_share(from_epochs)

    def _first_play(self, random: Random) -> tuple[int, Task] | None:
        if random.random() > self._chance_of_a_new_task():
            return None
        for task_id in [each for each in self._new if each not in self._queue.excluded]:
            task = self._pool[task_id]
            if self._queue.is_passed_over(task):
                self._queue.check_ahead([task])
            elif not self._queue.may_pass(task):
                del self._new[task_id]
            elif self._queue.is_ready(task):
                del self._new[task_id]
                return NEW, task
        return None


def _mixed_share(outcomes: Sequence[GroupOutcome]) -> float:
    """Estimate the share of mixed groups by Laplace's rule, which is never zero, so that no kind of draw dies out."""
    mixed = sum(0 < outcome.solved < outcome.scored for outcome in outcomes)
    return (mixed + 1) / (len(outcomes) + 2)
