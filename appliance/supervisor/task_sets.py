"""Which tasks a recipe trains on, and which it holds out."""

from dataclasses import dataclass
from random import Random

from appliance.errors import UserError
from appliance.gym.starter import task_file
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.tasks.loading import load_tasks
from appliance.text import one_line


@dataclass(frozen=True)
class TaskSets:
    train: list[Task]
    held_out: list[Task]
    notes: list[str]


def task_sets(recipe: Recipe) -> TaskSets:
    tasks = load_tasks(task_file(recipe.tasks.source), recipe.tasks.format)
    train = _limited([task for task in tasks if task.split == recipe.tasks.split], recipe.tasks.limit)
    if not train:
        splits = one_line(", ".join(sorted({task.split for task in tasks})))
        cause = f"tasks.split = {recipe.tasks.split!r} matches no task in {recipe.tasks.source}."
        raise UserError(cause, f"Set it to one of: {splits}.")
    held_out, notes = [], []
    if recipe.eval.enabled:
        others = load_tasks(task_file(recipe.eval.source), recipe.tasks.format) if recipe.eval.source else []
        # A file that is given only for evaluation need not label its rows.
        held_out = _limited(
            [task for task in others or tasks if task.split == recipe.eval.split] or others, recipe.eval.limit
        )
        if not held_out:
            notes.append(
                f'No task has "split": "{recipe.eval.split}" and eval.source is not set, so nothing is evaluated.'
            )
        elif shared := {task.id for task in train} & {task.id for task in held_out}:
            notes.append(f"{len(shared)} of the evaluation's tasks are also trained on, such as {min(shared)}.")
    if imaged := next((task for task in train + held_out if task.image), None):
        cause = f"The task {imaged.id} needs the image {imaged.image}, and this release runs no images."
        raise UserError(cause, "Give the task a `repo_path` instead.")
    return TaskSets(train, held_out, notes)


def _limited(tasks: list[Task], limit: int) -> list[Task]:
    """The same sample for every seed, so that runs can be compared."""
    if not 0 < limit < len(tasks):
        return tasks
    return [tasks[index] for index in sorted(Random(0).sample(range(len(tasks)), limit))]
