"""A run's training tasks, kept in a file. Only their ids stay in memory, however many and large they are."""

import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.store.folder import RunFolder
from appliance.tasks.held_out import tasks_behind, trained_tasks
from appliance.tasks.splits import task_sets
from appliance.utils.memory import return_free_memory


class DiskTaskIndex(Mapping[str, Task]):
    """A mapping from id to task that reads each task from a file when it is asked for."""

    def __init__(self, file: IO[bytes], spans: dict[str, tuple[int, int]]) -> None:
        self._file = file
        self._spans = spans

    def __getitem__(self, task_id: str) -> Task:
        size, start = self._spans[task_id]
        task: Task = pickle.loads(os.pread(self._file.fileno(), size, start))
        return task

    def __contains__(self, task_id: object) -> bool:
        return task_id in self._spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)


@dataclass(frozen=True)
class RunTasks:
    """A run's training tasks and held-out tasks, with notes on them for the user."""

    train: DiskTaskIndex
    held_out: list[Task]
    notes: list[str]


def load_run_tasks(recipe: Recipe, folder: RunFolder) -> RunTasks:
    """Read a run's tasks, and move those for training to disk."""
    tasks = task_sets(recipe, [*trained_tasks(folder), *tasks_behind(recipe.model)])
    # The file has no name, so nobody else can change what is unpickled.
    file = tempfile.TemporaryFile(dir=folder.scratch)  # noqa: SIM115
    spans = {}
    for task in tasks.train:
        start = file.tell()
        size = file.write(pickle.dumps(task))
        spans[task.id] = (size, start)
    file.flush()
    tasks.train.clear()
    return_free_memory()
    return RunTasks(DiskTaskIndex(file, spans), tasks.held_out, tasks.notes)
