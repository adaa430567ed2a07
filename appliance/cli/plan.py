"""`plan`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from appliance.cli.output import AsJson, RecipeWords, show, show_json


def plan(
    words: RecipeWords = None,
    machine: Annotated[Path | None, typer.Option(help="Plan for the machine in this `doctor --json` file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what `up` would do. Changes nothing."""
    from appliance.cli.recipes import check, chosen_recipe
    from appliance.machine.detect import machine_from, this_machine
    from appliance.plan.plan import make_plan
    from appliance.provision.trainer_env import planned_python
    from appliance.recipe.loading import dump_recipe
    from appliance.store.folder import run_folder

    _, recipe = chosen_recipe(words or [])
    task_notes = check(recipe)
    made = make_plan(recipe, machine_from(machine) if machine else this_machine())
    command = made.command(run_folder(recipe.run.name or "RUN").path, planned_python(made.cuda))
    if as_json:
        facts = {"trainer": made.trainer, "gpus": {"train": made.train_gpus, "serve": made.serve_gpus}}
        details = {
            "setup": list(made.setup.values()),
            "notes": [*made.notes, *task_notes],
            "recipe": recipe.model_dump(),
        }
        return show_json(facts | {"context": recipe.model.context, "command": command} | details)
    train = recipe.train
    lines = [
        f"Trainer: {made.trainer}, on {'GPU 0' if made.cuda else f'{made.cpus} CPU cores'}",
        f"Work: {train.steps} steps of {train.groups} groups of {train.group_size} episodes",
        f"Context: {recipe.model.context} tokens",
        "Set-up:",
        *(f"  {number}. {title}" for number, title in enumerate(made.setup.values(), 1)),
        f"Command: {shlex.join(command)}",
        *(f"Note: {note}" for note in (*made.notes, *task_notes)),
        f"\nThe recipe in full:\n\n{dump_recipe(recipe).rstrip()}",
    ]
    return show("\n".join(lines))
