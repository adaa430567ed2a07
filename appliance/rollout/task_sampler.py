"""The order of tasks. Each comes once in each epoch, in the seed's order, and may be drawn again on its merits."""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from random import Random
from statistics import pvariance

from appliance.records import Group, Task

REDRAWN = -1
"""In the place of an epoch, for a task that was drawn by its pass rate."""


def epoch_order(tasks: Mapping[str, Task], seed: int, used: Container[tuple[int, str]]) -> Iterator[tuple[int, Task]]:
    """Epochs and tasks, without those in `used`. A cursor would skip the tasks that were in flight at a stop."""
    for epoch in itertools.count():
        order = Random(f"{seed}/{epoch}").sample(list(tasks), len(tasks))
        yield from ((epoch, tasks[name]) for name in order if (epoch, name) not in used)


class PassRateSampler:
    """Draws every second task from those whose last group had mixed rewards. The epochs revisit all the others."""

    def __init__(self, seed: str) -> None:
        self._random = Random(seed)
        self._promise: dict[str, float] = {}

    def measured(self, task: str, rewards: Sequence[float]) -> None:
        self._promise.pop(task, None)
        # For a pass rate p this is p(1 - p), which is greatest where half of the episodes pass.
        if weight := pvariance(rewards):
            self._promise[task] = weight

    def finished(self, group: Group) -> None:
        self.measured(group.task.id, [episode.reward or 0.0 for episode in group.scored])

    def mixed_into(self, order: Iterator[tuple[int, Task]], tasks: Mapping[str, Task]) -> Iterator[tuple[int, Task]]:
        for entry in order:
            yield entry
            if self._promise:
                (name,) = self._random.choices(list(self._promise), list(self._promise.values()))
                # It is not drawn again until it has been measured again.
                del self._promise[name]
                yield REDRAWN, tasks[name]
