"""Wires the commands together, and turns expected failures into a message and an exit status."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from appliance.cli import (
    compare,
    control,
    doctor,
    episodes,
    evaluate,
    export,
    gateway,
    gym,
    images,
    improve,
    logs,
    pilot,
    plan,
    status,
    task_checks,
    tasks,
    tune,
    up,
)
from appliance.cli.output import say, show
from appliance.errors import ApplianceError, UserError
from appliance.utils.text import did_you_mean

app = typer.Typer(
    help="Train a coding agent with reinforcement learning on one machine or a cluster. Start with `appliance up`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    *(up.up, plan.plan, pilot.pilot, doctor.doctor, status.status, status.runs, logs.logs, episodes.episodes),
    *(control.watch, control.pause, control.checkpoint, control.stop, up.resume, export.export, gateway.gateway),
    *(compare.compare, tune.tune),
]
for _command in _COMMANDS:
    app.command()(_command)
app.command("eval")(evaluate.evaluate)
tasks.app.command()(task_checks.check)
tasks.app.command()(task_checks.selftest)
app.add_typer(tasks.app, name="tasks")
for _command in (improve.collect, improve.sft, improve.dpo, improve.skill):
    gym.app.command()(_command)
app.add_typer(gym.app, name="gym")
app.add_typer(images.app, name="images")


def _show_version(wanted: bool) -> None:
    if wanted:
        from appliance.utils.versions import appliance_version

        show(appliance_version())
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    words = sys.argv[1:]
    try:
        app(_launched(words[1:]) if words[:1] == ["launch"] else words, prog_name="appliance")
    except ApplianceError as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:
        say(f"Error: {error}")
        sys.exit(1)


def _launched(words: list[str]) -> list[str]:
    """launch.sh takes a command, or else the arguments of `up`."""
    commands = [*(command.__name__ for command in _COMMANDS), "eval", "tasks", "images", "gym"]
    if words and words[0] in (*commands, "-h", "--help", "--version", "help"):
        return ["--help"] if words[0] == "help" else words
    if words and words[0].isalpha() and not os.path.isfile(words[0]) and not os.path.isfile(f"{words[0]}.toml"):
        from appliance.recipe.loading import shipped_recipes

        if words[0] not in shipped_recipes():
            guess = did_you_mean(words[0], [*commands, "test", "benchmark", "lint", *shipped_recipes()])
            raise UserError(
                f"{words[0]!r} is neither a command nor a recipe.{guess}",
                "`bash launch.sh --help` lists the commands.",
            )
    return ["up", *words]
