"""`plan`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import AsJson, RecipeWords, show, show_json

if TYPE_CHECKING:
    from appliance.trainers.base import Plan


def plan(
    words: RecipeWords = None,
    machine: Annotated[Path | None, typer.Option(help="Plan for the machine in this `doctor --json` file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what `up` would do. Changes nothing."""
    from appliance.cli.recipes import check, chosen_recipe
    from appliance.machine.detect import machine_from, this_machine
    from appliance.planning import make_plan
    from appliance.recipe.loading import dump_recipe
    from appliance.store.folder import run_folder
    from appliance.supervisor.setup import setup_titles

    box = machine_from(machine) if machine else this_machine()
    _, recipe = chosen_recipe(words or [], box)
    task_notes = check(recipe)
    made = make_plan(recipe, box, run_folder(recipe.run.name) if recipe.run.name else None)
    recipe, command = made.recipe, made.command(run_folder(recipe.run.name or "RUN").path)
    notes = [*made.notes, *made.load_notes, *task_notes]
    if as_json:
        facts = {"trainer": made.trainer, "gpus": {"train": made.train_gpus, "serve": made.serve_gpus}}
        details = {
            "setup": list(setup_titles(made).values()),
            "estimate": made.estimate,
            "notes": notes,
            "recipe": recipe.model_dump(),
        }
        return show_json(facts | {"context": recipe.model.context, "command": command} | details)
    train, agent = recipe.train, recipe.agent
    lines = [
        f"Trainer: {made.trainer}, {_where(made)}",
        f"Work: {train.steps} steps of {train.groups} groups of {train.group_size} episodes",
        f"Context: {recipe.model.context} tokens",
        f"Agent: {agent.name}, for at most {agent.max_turns} turns of {agent.max_turn_tokens} tokens",
        *(["Memory, as an estimate:", *(f"  {line}" for line in made.estimate)] if made.estimate else []),
        "Set-up:",
        *(f"  {number}. {title}" for number, title in enumerate(setup_titles(made).values(), 1)),
        f"Command: {shlex.join(command)}",
        *(f"Note: {note}" for note in notes),
        f"\nThe recipe in full:\n\n{dump_recipe(recipe).rstrip()}",
    ]
    return show("\n".join(lines))


def _where(made: "Plan") -> str:
    if (cluster := made.recipe.cluster).train_nodes:
        each = f"each with {len(made.machine.gpus)} GPUs"
        return f"training on {cluster.train_nodes} nodes and serving on {cluster.serve_nodes}, {each}"
    if made.train_gpus == made.serve_gpus:
        return f"on GPU {made.train_gpus[0]}" if made.train_gpus else f"on {made.machine.cpus} CPU cores"
    train, serve = (", ".join(map(str, gpus)) for gpus in (made.train_gpus, made.serve_gpus))
    return f"training on GPUs {train} and serving on GPUs {serve}"
