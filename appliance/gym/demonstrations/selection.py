"""Which tasks may be demonstrated, and which of them a warm start takes."""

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
    """The training tasks that are not held out, whether or not the recipe evaluates, and notes on them.

    A `gold` patch would give a held-out task's answer away, so then its twins under other ids are left out too.
    """
    # Without a recipe, the one source is also `eval.source`, where every row of an unlabelled file would count.
    other_source = "" if recipe.eval.source == recipe.tasks.source else recipe.eval.source
    settings = recipe.eval.model_copy(update={"enabled": False, "limit": 0, "source": other_source})
    unlimited = recipe.model_copy(update={"eval": settings})
    sets = task_sets(unlimited)
    held_out: list[Task] = []
    if other_source:
        held_out, _ = evaluation_tasks(unlimited)
    else:
        # A source need not have the split `eval.split`.
        with suppress(UserError):
            held_out, _ = evaluation_tasks(unlimited)
    signs = ("id", "problem statement", "fix") if gold else ("id",)
    repeats = {each.task for each in overlaps(held_out, sets.train) if each.same in signs}
    is_unseen = all(task.split == UNSEEN for task in sets.train)
    if is_unseen or len(repeats) == len(sets.train):
        otherwise = "" if is_unseen else ", or let the recipe's [eval] table name others"
        raise UserError(
            f"All the tasks of tasks.split = {recipe.tasks.split!r} are held out, and those are never demonstrated.",
            f"Set tasks.split to the training tasks{otherwise}.",
        )
    notes = [f"{len(repeats)} training tasks repeat a held-out one, and are not demonstrated."] if repeats else []
    return [task for task in sets.train if task.id not in repeats], [*sets.notes, *notes]


def varied(tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
    """At most `count` tasks, with a second one of a function only once every function has had its first."""
    earlier = Counter[str]()
    rounds = {}
    for task in Random(seed).sample(tasks, len(tasks)):
        function = task.function.rpartition("::")[2] or task.id
        rounds[task] = earlier[function]
        earlier[function] += 1
    return sorted(rounds, key=rounds.__getitem__)[:count]
