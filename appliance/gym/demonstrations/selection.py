"""Chooses which tasks may be demonstrated, and which of them a warm start takes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from random import Random

from appliance.errors import UserError
from appliance.gym.build.splits import UNSEEN
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.tasks.overlap import overlaps
from appliance.tasks.splits import evaluation_tasks, task_sets


def demonstrable_tasks(recipe: Recipe, gold: bool) -> tuple[list[Task], list[str]]:
    """Return the training tasks that are not held out, whether or not the recipe evaluates, and notes on them.

    A `gold` patch would give a held-out task's answer away, so then its twins under other ids are left out too.
    """
    # Without a recipe, the one source is also `eval.source`, where every row of an unlabelled file would count.
    other_source = "" if recipe.eval.source == recipe.tasks.source else recipe.eval.source
    eval_settings = recipe.eval.model_copy(update={"enabled": False, "limit": 0, "source": other_source})
    unlimited = recipe.model_copy(update={"eval": eval_settings})
    sets = task_sets(unlimited)
    held_out: list[Task] = []
    if other_source:
        held_out, _ = evaluation_tasks(unlimited)
    else:
        # A source need not have the split `eval.split`.
        with suppress(UserError):
            held_out, _ = evaluation_tasks(unlimited)

    overlap_kinds = ("id", "problem statement", "fix") if gold else ("id",)
    repeats = {overlap.task for overlap in overlaps(held_out, sets.train) if overlap.same in overlap_kinds}
    is_unseen = all(task.split == UNSEEN for task in sets.train)
    if is_unseen or len(repeats) == len(sets.train):
        alternative = "" if is_unseen else ", or let the recipe's [eval] table name others"
        raise UserError(
            f"All the tasks of tasks.split = {recipe.tasks.split!r} are held out, and those are never demonstrated.",
            f"Set tasks.split to the training tasks{alternative}.",
        )
    notes = list(sets.notes)
    if repeats:
        notes.append(f"{len(repeats)} training tasks repeat a held-out one, and are not demonstrated.")
    return [task for task in sets.train if task.id not in repeats], notes


def sample_across_functions(tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
    """Sample at most `count` tasks, with a second one of a function only once every function has had its first."""
    drawn = Counter[str]()
    rank_in_function = {}
    for task in Random(seed).sample(tasks, len(tasks)):
        function = task.function.rpartition("::")[2] or task.id
        rank_in_function[task] = drawn[function]
        drawn[function] += 1
    return sorted(rank_in_function, key=lambda task: rank_in_function[task])[:count]
