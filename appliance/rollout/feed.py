"""The order of tasks. It is fixed by the seed, and each task comes once in each epoch."""

import itertools
from collections.abc import Container, Iterator, Sequence
from random import Random

from appliance.records import Task


def task_feed(tasks: Sequence[Task], seed: int, used: Container[tuple[int, str]]) -> Iterator[tuple[int, Task]]:
    """Epochs and tasks, without those in `used`. A cursor would skip the tasks that were in flight at a stop."""
    for epoch in itertools.count():
        order = Random(f"{seed}/{epoch}").sample(tasks, len(tasks))
        yield from ((epoch, task) for task in order if (epoch, task.id) not in used)
