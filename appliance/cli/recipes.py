"""From a command's words to a recipe that is known to be worth starting."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from appliance.agents.registry import load_agent
from appliance.cli.output import say
from appliance.errors import UserError
from appliance.gym.demonstrations.expert.toolsets import toolset_of
from appliance.machine.detect import Machine
from appliance.planning import make_plan
from appliance.recipe.loading import SHIPPED_TASKS, differences, load_recipe, word_settings
from appliance.recipe.schema import RUN_NAME, Recipe
from appliance.report.reporters import check_report
from appliance.report.webhook import webhook_address
from appliance.sandbox.create import runtime_class
from appliance.store.folder import RunFolder, run_folder
from appliance.tasks.listing import named_format
from appliance.tasks.splits import eval_source_tasks, on_hub, task_sets
from appliance.trainers.default_recipe import AUTO_RECIPES, auto_recipe, default_recipe
from appliance.trainers.model.download import check_model_name


def split_words(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """The recipe, if the first word names one, and the settings."""
    if words and ("=" not in words[0] or os.path.isfile(words[0])):
        return words[0], words[1:]
    return None, words


def chosen_recipe(words: Sequence[str], machine: Machine) -> tuple[str, Recipe]:
    """The recipe's name, and the recipe. Without one, a run that exists keeps its own, or the machine decides."""
    name, settings = split_words(words)
    if name is None and (run := word_settings(settings).get("run.name")) and re.fullmatch(RUN_NAME, str(run.value)):
        saved = run_folder(str(run.value)).recipe
        name = str(saved) if saved.exists() else None
    name = name or default_recipe(machine)
    recipe = load_recipe(name, settings, partial(auto_recipe, machine))
    if recipe.run.name and (saved := run_folder(recipe.run.name).recipe).exists():
        recipe = _as_first_fitted(name, settings, recipe, load_recipe(str(saved)))
    return name, recipe


def _as_first_fitted(name: str, settings: Sequence[str], recipe: Recipe, saved: Recipe) -> Recipe:
    """For a run that exists, `extends = "auto"` stays what it was, although the machine may have changed."""
    fitted = [recipe]
    for base in AUTO_RECIPES:
        with suppress(UserError):
            fitted.append(load_recipe(name, settings, partial(str, base)))
    return min(fitted, key=lambda each: len(differences(saved, each)))


def check(recipe: Recipe) -> list[str]:
    """Find the mistakes that take no download and no change to find. Returns notes on the tasks."""
    load_agent(recipe)
    if recipe.warm_start.demonstrations:
        toolset_of(recipe.agent.name)
    runtime_class(recipe.sandbox.runtime)
    check_model_name(recipe.model)
    splits = SHIPPED_TASKS.get(recipe.tasks.source)
    if splits and recipe.tasks.split not in splits:
        cause = f"tasks.split = {recipe.tasks.split!r} matches no starter task."
        raise UserError(cause, f"Set it to {' or '.join(splits)}.")
    named_format(recipe.tasks.format)
    check_report(recipe)
    webhook_address()
    return _task_notes(recipe)


def ready_to_run(recipe: Recipe, machine: Machine, folder: RunFolder | None) -> Recipe:
    """Checked and planned. What the machine's load has changed is said here, since the run cannot."""
    check(recipe)
    plan = make_plan(recipe, machine, folder)
    for note in plan.load_notes:
        say(f"Note: {note}")
    return plan.recipe


def _task_notes(recipe: Recipe) -> list[str]:
    """Reads only the sources that are on disk already."""
    train, evaluation = recipe.tasks.source, recipe.eval.source if recipe.eval.enabled else ""
    notes = [f"{each} is no local path, so it is read from the hub." for each in (train, evaluation) if on_hub(each)]
    if not os.path.isabs(train):
        return notes + (eval_source_tasks(recipe)[1] if os.path.isabs(evaluation) else [])
    if evaluation and not os.path.isabs(evaluation):
        recipe = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"enabled": False})})
    return notes + task_sets(recipe).notes
