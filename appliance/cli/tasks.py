"""`tasks show` and `tasks grade`."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from appliance.cli.output import AsJson, progress_lines, say, show, show_json, show_table
from appliance.errors import UserError
from appliance.records import Task
from appliance.utils.files import is_hub_id

if TYPE_CHECKING:
    from appliance.recipe.schema import SandboxConfig

app = typer.Typer(help="Look at tasks, check them, and grade patches.", no_args_is_help=True)
Source = Annotated[str, typer.Argument(help="A task file, a folder, a hub data set as owner/name, or `starter`.")]
Format = Annotated[str, typer.Option("--format", help="As the recipe key tasks.format.")]
Split = Annotated[str, typer.Option("--split", help="Only this split. Default: all.")]
Revision = Annotated[str, typer.Option("--revision", help="A branch, tag or commit of a hub data set.")]
_MISSES_SHOWN = 20
_COLUMNS = ("id", "split", "format", "image", "repo_path", "workdir", "test_command", "fail_to_pass", "pass_to_pass")


def chosen_tasks(source: str, format_name: str, split: str, revision: str, ids: Sequence[str] = ()) -> list[Task]:
    """The tasks with these ids. Without any, all tasks, and each row that is set aside is named."""
    from appliance.tasks.listing import summary
    from appliance.tasks.loading import TaskSource, task_named
    from appliance.tasks.starter.build import task_file

    opened = TaskSource(source if is_hub_id(source, Path.cwd()) else task_file(source), format_name, revision)
    try:
        tasks = opened.required(split, "--split")
    finally:
        refusals = [] if ids else opened.refusals
        for refusal in refusals:
            if not refusal.language:
                say(f"Set aside {refusal}")
        if foreign := [refusal for refusal in refusals if refusal.language]:
            say(f"Set aside {summary(foreign)}" if len(foreign) == 1 else summary(foreign))
    return [task_named(tasks, task_id, opened.refusals) for task_id in ids] or tasks


def only_sandbox_settings(words: Sequence[str]) -> "SandboxConfig":
    from appliance.recipe.loading import sandbox_settings, word_settings

    given = word_settings(words)
    if other := next((key for key in given if not key.startswith("sandbox.")), None):
        raise UserError(f"{other} is not taken here.", "Give only sandbox keys. `--help` lists the options.")
    return sandbox_settings(given)


@app.command("show")
def show_tasks(
    source: Source, format_name: Format = "auto", split: Split = "", revision: Revision = "", as_json: AsJson = False
) -> None:
    """List the tasks as they are understood."""
    # Reading makes no cycles, and the collector would walk every test id of a large data set.
    gc.disable()
    tasks = chosen_tasks(source, format_name, split, revision)
    if as_json:
        return _show_as_json(tasks)
    rows = [(task.id, task.split, len(task.fail_to_pass), len(task.pass_to_pass), task.problem[:70]) for task in tasks]
    return show_table(("ID", "SPLIT", "FAIL_TO_PASS", "PASS_TO_PASS", "PROBLEM"), rows)


def _show_as_json(tasks: Sequence[Task]) -> None:
    """What `show_json` would print, a task at a time: a large data set's test ids come to gigabytes."""
    for number, task in enumerate(tasks):
        entry = [{column: getattr(task, column) for column in _COLUMNS}]
        try:
            text = orjson.dumps(entry, str, orjson.OPT_INDENT_2).decode("ascii")
        except (UnicodeDecodeError, orjson.JSONEncodeError):
            text = json.dumps(entry, indent=2, default=str)
        print("," if number else "[", text[1:-2], sep="", end="")
    print("\n]")


@app.command()
def grade(
    source: Source,
    task_id: Annotated[str, typer.Argument(metavar="ID")],
    patch: Annotated[Path, typer.Option(help="A unified diff, as `git diff` writes it. It may be empty.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="sandbox.KEY=VALUE")] = None,
    format_name: Format = "auto",
    split: Split = "",
    revision: Revision = "",
    as_json: AsJson = False,
) -> None:
    """Grade one patch in a fresh sandbox. Exits 0 whatever the reward."""
    import asyncio

    from appliance.grading.grader import Grader
    from appliance.records import Verdict
    from appliance.sandbox.create import runtime_for
    from appliance.utils.files import read_patch

    limits, task, text = (
        only_sandbox_settings(settings or []),
        chosen_tasks(source, format_name, split, revision, [task_id])[0],
        read_patch(patch),
    )

    async def graded() -> Verdict:
        async with runtime_for([task], limits, progress_lines()) as runtime:
            return await Grader(runtime).grade_patch(task, text)

    verdict = asyncio.run(graded())
    if as_json:
        return show_json(
            {name: getattr(verdict, name) for name in ("reward", "flags", "parts", "not_passed", "output")}
        )
    misses = [f"{outcome}: {test}" for test, outcome in verdict.not_passed.items()]
    lines = [verdict.output.rstrip(), *misses[:_MISSES_SHOWN], verdict.flags and f"Flags: {', '.join(verdict.flags)}"]
    return show("\n".join([*map(str, filter(None, lines)), f"Reward: {verdict.reward:g}"]))
