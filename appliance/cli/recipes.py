"""Turns a command's words into a recipe that has been checked and planned, and names the folder of a new run.

This module is slow to import, so commands import it when they run.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from appliance.agents.registry import load_agent
from appliance.cli.output import say
from appliance.errors import UserError
from appliance.gym.demonstrations.expert.toolsets import toolset_of
from appliance.machine.detect import Machine
from appliance.planning import make_plan
from appliance.recipe.loading import SHIPPED_TASKS, load_recipe, recipe_differences, word_settings
from appliance.recipe.schema import RUN_NAME, Recipe
from appliance.report.reporters import check_report
from appliance.report.webhook import webhook_address
from appliance.sandbox.create import runtime_class
from appliance.store.folder import RunFolder, run_folder
from appliance.tasks.listing import named_format
from appliance.tasks.splits import eval_source_tasks, on_hub, task_sets
from appliance.trainers.default_recipe import AUTO_RECIPES, auto_recipe, default_recipe
from appliance.trainers.model.download import check_model_name
from appliance.trainers.registry import backend_of


def split_words(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """Split a command's words into the name of a recipe or run, if the first word is one, and `key=value` settings."""
    if words and ("=" not in words[0] or os.path.isfile(words[0])):
        return words[0], words[1:]
    return None, words


def choose_recipe(words: Sequence[str], machine: Machine) -> tuple[str, Recipe]:
    """Return the name of the recipe that the words ask for, and the recipe with their settings.

    If they name none, a run that exists keeps its own, and a new run gets the machine's default.
    """
    name, settings = split_words(words)
    if name is None:
        name = _saved_recipe_file(settings)
    name = name or default_recipe(machine)
    recipe = load_recipe(name, settings, partial(auto_recipe, machine))
    if recipe.run.name:
        saved_file = run_folder(recipe.run.name).recipe
        if saved_file.exists():
            recipe = _closest_to_saved(name, settings, recipe, saved=load_recipe(str(saved_file)))
    return name, recipe


def _saved_recipe_file(settings: Sequence[str]) -> str | None:
    """The recipe file of the run that a `run.name` setting names, if that run exists."""
    setting = word_settings(settings).get("run.name")
    if not setting or not re.fullmatch(RUN_NAME, str(setting.value)):
        return None
    saved_file = run_folder(str(setting.value)).recipe
    return str(saved_file) if saved_file.exists() else None


def _closest_to_saved(name: str, settings: Sequence[str], recipe: Recipe, saved: Recipe) -> Recipe:
    """Load the recipe with each meaning of `extends = "auto"`, and return the one that differs least from `saved`.

    So a run that exists keeps the base that it began with, although the machine may have changed.
    """
    candidates = [recipe]
    for base in AUTO_RECIPES:
        with suppress(UserError):
            candidates.append(load_recipe(name, settings, partial(str, base)))
    return min(candidates, key=lambda candidate: len(recipe_differences(saved, candidate)))


def check_recipe(recipe: Recipe) -> list[str]:
    """Raise `UserError` for any mistake that shows without a download or a change. Returns notes on the tasks."""
    # Each of these look-ups raises if the recipe names something that does not exist.
    backend_of(recipe)
    load_agent(recipe)
    if recipe.warm_start.demonstrations:
        toolset_of(recipe.agent.name)
    runtime_class(recipe.sandbox.runtime)
    check_model_name(recipe.model)
    _check_shipped_split(recipe)
    named_format(recipe.tasks.format)
    check_report(recipe)
    webhook_address()
    return _task_notes(recipe)


def check_and_plan(recipe: Recipe, machine: Machine, folder: RunFolder | None) -> Recipe:
    """Check a recipe, and return it as planned for the machine.

    What the machine's load has changed is printed here, since the run makes its own plan later and cannot say so.
    """
    check_recipe(recipe)
    plan = make_plan(recipe, machine, folder)
    for note in plan.load_notes:
        say(f"Warning: {note}")
    return plan.recipe


def create_run_folder(recipe_name: str) -> RunFolder:
    """Create the folder of a new run, which is named after its recipe and the time."""
    stem = Path(recipe_name).name.removesuffix(".toml")
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-")[:60] or "run"
    while True:
        folder = run_folder(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}")
        if folder.create():
            return folder
        time.sleep(0.3)  # Another run has taken this second's name.


def _check_shipped_split(recipe: Recipe) -> None:
    splits = SHIPPED_TASKS.get(recipe.tasks.source)
    if splits and recipe.tasks.split not in splits:
        cause = f"tasks.split = {recipe.tasks.split!r} matches no starter task."
        raise UserError(cause, f"Set it to {' or '.join(splits)}.")


def _task_notes(recipe: Recipe) -> list[str]:
    """Notes on the recipe's tasks. Only the sources that are on disk already are read, and their paths are absolute."""
    train_source = recipe.tasks.source
    eval_source = recipe.eval.source if recipe.eval.enabled else ""
    notes = [
        f"{source} is no local path, so it is read from the hub."
        for source in (train_source, eval_source)
        if on_hub(source)
    ]
    if os.path.isabs(train_source):
        if eval_source and not os.path.isabs(eval_source):
            recipe = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"enabled": False})})
        notes += task_sets(recipe).notes
    elif os.path.isabs(eval_source):
        _, eval_notes = eval_source_tasks(recipe)
        notes += eval_notes
    return notes
