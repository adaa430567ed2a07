"""Completing the store of a run that the first release (commit 9a425a3) began, so that a resume keeps its best step.

Of an evaluation's conditions, that release recorded only the agent's settings, the context, the temperature and a hash
of the held-out ids. It knew the trained tasks only by their ids.
"""

import ast
import hashlib
import tomllib
from collections.abc import Mapping

from appliance.evaluation.conditions import (
    TASKS,
    Conditions,
    recipe_conditions,
    record_conditions,
    recorded_conditions,
)
from appliance.evaluation.task_digests import TaskDigests
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.store.writer import Writer

_TAKEN_AS_UNCHANGED = (
    "An older release stored only the ids of this run's held-out tasks, so they are taken to be unchanged. "
    "If you have edited them, the earlier scores do not compare with the next."
)


def complete_settings(store: Writer) -> None:
    """Take the settings that were not recorded from the recipe that the run last started with."""
    text = store.get("recipe")
    if not isinstance(text, str):
        return
    for step in _incomplete_steps(store):
        last = recipe_conditions(Recipe.model_validate(tomllib.loads(text)))
        record_conditions(store, step, last | recorded_conditions(store, step), tasks={})


def complete_tasks(store: Writer, today: Conditions, tasks: TaskDigests) -> list[str]:
    """If the held-out ids are the same, take the tasks and the agent's code to be as they are today. Returns a note."""
    evaluated_with = store.get("evaluated_with")
    if not isinstance(evaluated_with, str):
        return []
    settings, _ = ast.literal_eval(evaluated_with)
    # That release's fact `contest` is the hash of the settings and the held-out ids.
    if store.get("contest") != hashlib.sha256(repr((settings, list(tasks))).encode()).hexdigest():
        return []
    steps = [step for step in _incomplete_steps(store) if step >= int(store.get("comparable_from") or 0)]
    for step in steps:
        record_conditions(store, step, today | recorded_conditions(store, step), tasks)
    return [_TAKEN_AS_UNCHANGED] if steps else []


def complete_trained(store: Writer, train: Mapping[str, Task]) -> None:
    """Record the content of the tasks that the older release's steps name only by id, as they are today."""
    recorded = store.trained_task_contents()
    lacking = [task_id for task_id in store.trained_task_ids() if task_id not in recorded]
    store.add_trained_tasks(train[task_id] for task_id in lacking if task_id in train)


def _incomplete_steps(store: Writer) -> list[int]:
    return [step for step in store.evaluated_steps() if TASKS not in recorded_conditions(store, step)]
