"""`up` and `resume`."""

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import RecipeWords, say
from appliance.errors import UserError

if TYPE_CHECKING:
    from appliance.recipe.schema import Recipe
    from appliance.store.folder import RunFolder

NoTui = Annotated[bool, typer.Option("--no-tui", help="Print progress until the run ends.")]
Detach = Annotated[bool, typer.Option("--detach", help="Start the run and return.")]


def up(words: RecipeWords = None, no_tui: NoTui = False, detach: Detach = False) -> None:
    """Set up and train. Resumes the run if run.name exists."""
    _start(*prepared(words or []), no_tui, detach)


def prepared(words: list[str]) -> tuple["RunFolder", "Recipe"]:
    say("Checking the recipe.")
    from appliance.cli.recipes import chosen_recipe, ready_to_run
    from appliance.machine.detect import this_machine
    from appliance.store.folder import run_folder

    machine = this_machine()
    name, recipe = chosen_recipe(words, machine)
    folder = run_folder(recipe.run.name) if recipe.run.name else None
    recipe = ready_to_run(recipe, machine, folder)
    return folder or _new_folder(name), recipe


def named(recipe: "Recipe", folder: "RunFolder") -> "Recipe":
    return recipe.model_copy(update={"run": recipe.run.model_copy(update={"name": recipe.run.name or folder.name})})


def resume(
    words: Annotated[list[str] | None, typer.Argument(metavar="RUN KEY=VALUE", help="Default: the latest.")] = None,
    no_tui: NoTui = False,
    detach: Detach = False,
) -> None:
    """Let a paused run go on, or start an ended one from its last checkpoint, with its own recipe."""
    from appliance.cli.recipes import ready_to_run, split_words
    from appliance.machine.detect import this_machine
    from appliance.recipe.loading import load_recipe, word_settings
    from appliance.store.folder import find_run

    name, settings = split_words(words or [])
    if "run.name" in word_settings(settings):
        raise UserError("`resume` does not take run.name.", "Write `appliance resume NAME`.")
    folder = find_run(name)
    recipe = load_recipe(str(folder.recipe), settings)
    _start(folder, ready_to_run(recipe, this_machine(), folder), no_tui, detach)


def _start(folder: "RunFolder", recipe: "Recipe", no_tui: bool, detach: bool) -> None:
    from appliance.cli.follow import attach
    from appliance.recipe.loading import differences
    from appliance.store.control import send_action
    from appliance.store.reader import Reader
    from appliance.supervisor.launch import (
        ask_to_stop,
        last_recipe,
        refuse_unfit_resume,
        secrets_given,
        start_run,
        wait_for_end,
    )

    recipe = named(recipe, folder)
    news, paused = f"Started the run {folder.name} in {folder.path}.", False
    if folder.store.exists():
        changes = differences(last_recipe(folder) or recipe, recipe)
        with Reader(folder) as reader:
            run = reader.run()
            if run.state == "paused":
                changes += [
                    f"{name} is set" for name in secrets_given() if name not in str(reader.get("secrets_given"))
                ]
        if run.state == "finished" and not changes:
            key = "train.max_hours" if run.step < run.total_steps else "train.steps"
            say(f"The run {folder.name} has finished. To train it further, raise {key}.")
            return attach(folder, tui=False)
        news = f"Resumed the run {folder.name}." + "".join(f"\n  {change}" for change in changes)
        paused = run.state == "paused" and not changes
        if run.state == "paused" and changes and run.pid:
            refuse_unfit_resume(folder, recipe)
            say("Stopping the paused run, to start it with the changes.")
            ask_to_stop(run.pid)
            with Reader(folder) as reader:
                wait_for_end(reader)
    if paused:
        send_action(folder, "resume")
    else:
        start_run(folder, recipe)
    say(news)
    if detach:
        return say(f"See it with `appliance watch {folder.name}`.")
    return attach(folder, tui=not no_tui)


def _new_folder(recipe_name: str) -> "RunFolder":
    from appliance.store.folder import run_folder

    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(recipe_name).name.removesuffix(".toml")).strip("._-")[:60] or "run"
    while True:
        folder = run_folder(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}")
        if folder.create():
            return folder
        time.sleep(0.3)
