"""Keeping the tasks that a run trains on, or has trained on, out of its held-out scores."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from appliance.errors import UserError
from appliance.recipe.schema import ModelConfig
from appliance.records import Task
from appliance.store.folder import RunFolder, enclosing_run
from appliance.store.reader import Reader
from appliance.store.warm_start import WarmStartFolder
from appliance.tasks.overlap import Overlap, overlaps

_SAME_TASK = ("id", "problem statement", "fix")
"""What makes two tasks the same. Two different bugs may share a commit, so that is only worth a warning."""


def trained_tasks(folder: RunFolder) -> list[Task]:
    """Return the tasks of a run's steps and of its warm start, whatever its recipe says today.

    Each has its id, problem and fix. Those of a warm start, or of an older release's steps, have only the id.
    """
    with Reader(folder) as reader:
        contents = reader.trained_task_contents()
        tasks = {}
        for task_id in reader.trained_task_ids():
            problem, patch = contents.get(task_id, ("", ""))
            tasks[task_id] = Task(task_id, problem, patch)
    warm_start = WarmStartFolder(folder)
    if warm_start.model.exists():
        for store in warm_start.path.glob("*/run.sqlite"):
            with Reader(RunFolder(store.parent)) as reader:
                tasks = {task_id: Task(task_id, "") for task_id in reader.played_tasks()} | tasks
    return list(tasks.values())


def tasks_behind(model: ModelConfig) -> list[Task]:
    """Return the tasks that a model has been trained on, as far as the run whose folder holds it can tell."""
    run = enclosing_run(Path(model.name)) if os.path.isabs(model.name) else None
    with suppress(UserError):
        return trained_tasks(run) if run else []
    return []


def repeated_tasks(train: Sequence[Task], trained: Sequence[Task], held_out: Sequence[Task]) -> list[Overlap]:
    """Return the held-out tasks that are one of `train`, or one that was `trained` earlier, under any id."""
    current = {task.id: task for task in train}
    earlier = [task for task in trained if task.id not in current or _only_shares_id(task, current[task.id])]
    held_out_by_id = {task.id: task for task in held_out}
    known = []
    for task in [*train, *earlier]:
        # Two sources may both number their tasks from 1.
        if task.id in held_out_by_id and _only_shares_id(task, held_out_by_id[task.id]):
            task = replace(task, id=f"{task.id} of the training source")
        known.append(task)
    return [overlap for overlap in overlaps(known, held_out) if overlap.same in _SAME_TASK]


def _only_shares_id(known: Task, other: Task) -> bool:
    """Return whether two tasks differ in problem and in fix. That cannot be said of a task known only by its id."""
    fix = known.patch or known.setup_patch
    if not (known.problem or fix):
        return False
    return known.problem != other.problem and not (fix and fix == (other.patch or other.setup_patch))
