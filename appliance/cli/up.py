"""The `up` and `resume` commands, which start a run or let one go on."""

from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import RecipeWords
from appliance.cli.output import say
from appliance.errors import UserError

if TYPE_CHECKING:
    from appliance.recipe.schema import Recipe
    from appliance.store.folder import RunFolder
    from appliance.store.views import RunView

NoTui = Annotated[bool, typer.Option("--no-tui", help="Print progress until the run ends.")]
Detach = Annotated[bool, typer.Option("--detach", help="Start the run and return.")]


def up(words: RecipeWords = None, no_tui: NoTui = False, detach: Detach = False) -> None:
    """Set up and train. Resumes the run if run.name exists."""
    folder, recipe = prepare_run(words or [])
    _start_and_attach(folder, recipe, tui=not no_tui, detach=detach)


def resume(
    words: Annotated[list[str] | None, typer.Argument(metavar="RUN KEY=VALUE", help="Default: the latest.")] = None,
    no_tui: NoTui = False,
    detach: Detach = False,
) -> None:
    """Let a paused run go on, or start an ended one from its last checkpoint, with its own recipe."""
    from appliance.cli.recipes import check_and_plan, split_words
    from appliance.machine.detect import this_machine
    from appliance.recipe.loading import load_recipe, word_settings
    from appliance.store.folder import find_run

    name, settings = split_words(words or [])
    if "run.name" in word_settings(settings):
        raise UserError("`resume` does not take run.name.", "Write `appliance resume NAME`.")
    folder = find_run(name)
    recipe = check_and_plan(load_recipe(str(folder.recipe), settings), this_machine(), folder)
    _start_and_attach(folder, _with_run_name(recipe, folder), tui=not no_tui, detach=detach)


def prepare_run(words: list[str]) -> tuple["RunFolder", "Recipe"]:
    """Return the folder and the planned recipe of the run that the words describe.

    A run without a name gets a new folder, but only once its recipe has passed the checks.
    """
    say("Checking the recipe.")  # This comes first, since the imports take a moment.
    from appliance.cli.recipes import check_and_plan, choose_recipe, create_run_folder
    from appliance.machine.detect import this_machine
    from appliance.store.folder import run_folder

    machine = this_machine()
    recipe_name, recipe = choose_recipe(words, machine)
    folder = run_folder(recipe.run.name) if recipe.run.name else None
    recipe = check_and_plan(recipe, machine, folder)
    folder = folder or create_run_folder(recipe_name)
    return folder, _with_run_name(recipe, folder)


def _with_run_name(recipe: "Recipe", folder: "RunFolder") -> "Recipe":
    """The recipe with the folder's name as its run.name, unless it has one."""
    run_table = recipe.run.model_copy(update={"name": recipe.run.name or folder.name})
    return recipe.model_copy(update={"run": run_table})


def _start_and_attach(folder: "RunFolder", recipe: "Recipe", *, tui: bool, detach: bool) -> None:
    """Start the run, or resume it if it exists, and then show it."""
    from appliance.cli.follow import attach
    from appliance.supervisor.launch import start_run

    if folder.store.exists():
        run, changes = _run_and_changes(folder, recipe)
        if run.state == "finished" and not changes:
            key = "train.max_hours" if run.step < run.total_steps else "train.steps"
            say(f"The run {folder.name} has finished. To train it further, raise {key}.")
            attach(folder, tui=False)
            return
        _resume_run(folder, recipe, run, changes)
        say("\n  ".join([f"Resumed the run {folder.name}.", *changes]))
    else:
        start_run(folder, recipe)
        say(f"Started the run {folder.name} in {folder.path}.")
    if detach:
        say(f"See it with `appliance watch {folder.name}`.")
    else:
        attach(folder, tui=tui)


def _run_and_changes(folder: "RunFolder", recipe: "Recipe") -> tuple["RunView", list[str]]:
    """The state of a run that exists, and how this start differs from its last."""
    from appliance.recipe.loading import recipe_differences
    from appliance.store.reader import Reader
    from appliance.supervisor.launch import last_recipe, secrets_given

    changes = recipe_differences(last_recipe(folder) or recipe, recipe)
    with Reader(folder) as reader:
        run = reader.run()
        if run.state == "paused":
            # A paused supervisor has the environment that it started with, so a new secret needs a restart.
            known_secrets = str(reader.get("secrets_given"))
            changes += [f"{name} is set" for name in secrets_given() if name not in known_secrets]
    return run, changes


def _resume_run(folder: "RunFolder", recipe: "Recipe", run: "RunView", changes: list[str]) -> None:
    """Let a paused run go on if nothing has changed. Otherwise start a new supervisor, after stopping a paused one."""
    from appliance.store.control import send_action
    from appliance.store.reader import Reader
    from appliance.supervisor.launch import ask_to_stop, refuse_unfit_resume, start_run, wait_for_end

    if run.state == "paused" and not changes:
        send_action(folder, "resume")
        return
    if run.state == "paused" and run.pid:
        refuse_unfit_resume(folder, recipe)
        say("Stopping the paused run, to start it with the changes.")
        ask_to_stop(run.pid)
        with Reader(folder) as reader:
            wait_for_end(reader)
    start_run(folder, recipe)
