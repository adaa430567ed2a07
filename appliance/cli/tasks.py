"""The `tasks show` and `tasks grade` commands, and how every `tasks` command reads its source."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from appliance.cli.options import AsJson
from appliance.cli.output import progress_printer, say, show, show_json, show_table
from appliance.errors import UserError
from appliance.records import Task, Verdict
from appliance.utils.files import is_hub_id, read_patch

if TYPE_CHECKING:
    from appliance.recipe.schema import SandboxConfig
    from appliance.tasks.loading import TaskSource

Source = Annotated[str, typer.Argument(help="A task file, a folder, a hub data set as owner/name, or `starter`.")]
Format = Annotated[str, typer.Option("--format", help="As the recipe key tasks.format.")]
Split = Annotated[str, typer.Option("--split", help="Only this split. Default: all.")]
Revision = Annotated[str, typer.Option("--revision", help="A branch, tag or commit of a hub data set.")]
_FAILED_TESTS_SHOWN = 20
_TASK_KEYS = ("id", "split", "format", "image", "repo_path", "workdir", "test_command", "fail_to_pass", "pass_to_pass")
_VERDICT_KEYS = ("reward", "flags", "parts", "not_passed", "output")


def load_tasks(source: str, format_name: str, split: str, revision: str, ids: Sequence[str] = ()) -> list[Task]:
    """Read the tasks with these ids. Without any, read all tasks, and print each row that is set aside."""
    from appliance.tasks.loading import TaskSource, task_named
    from appliance.tasks.starter.build import task_file

    location = source if is_hub_id(source, Path.cwd()) else task_file(source)
    task_source = TaskSource(location, format_name, revision)
    try:
        tasks = task_source.require_split(split, "--split")
    finally:
        if not ids:
            _say_what_is_set_aside(task_source)
    if ids:
        return [task_named(tasks, task_id, task_source.refusals) for task_id in ids]
    return tasks


def _say_what_is_set_aside(task_source: "TaskSource") -> None:
    """Print each row that was refused. Those in a language that is not supported share one line."""
    from appliance.tasks.listing import summarize_refusals

    other_languages = []
    for refusal in task_source.refusals:
        if refusal.language:
            other_languages.append(refusal)
        else:
            say(f"Set aside {refusal}")
    if len(other_languages) == 1:
        say(f"Set aside {summarize_refusals(other_languages)}")
    elif other_languages:
        say(summarize_refusals(other_languages))


def parse_sandbox_settings(words: Sequence[str]) -> "SandboxConfig":
    """Build the [sandbox] table from `sandbox.KEY=VALUE` words, and refuse any other key."""
    from appliance.recipe.loading import sandbox_settings, word_settings

    settings = word_settings(words)
    for key in settings:
        if not key.startswith("sandbox."):
            raise UserError(f"This command does not take {key}.", "Give only sandbox keys. `--help` lists the options.")
    return sandbox_settings(settings)


def show_tasks(
    source: Source, format_name: Format = "auto", split: Split = "", revision: Revision = "", as_json: AsJson = False
) -> None:
    """List the tasks as they are understood."""
    # Reading makes no cycles, and the garbage collector would walk every test id of a large data set.
    gc.disable()
    tasks = load_tasks(source, format_name, split, revision)
    if as_json:
        _show_as_json(tasks)
        return
    rows = [(task.id, task.split, len(task.fail_to_pass), len(task.pass_to_pass), task.problem[:70]) for task in tasks]
    show_table(("ID", "SPLIT", "FAIL_TO_PASS", "PASS_TO_PASS", "PROBLEM"), rows)


def _show_as_json(tasks: Sequence[Task]) -> None:
    """Print what `show_json` would, but one task at a time, since a large data set's test ids come to gigabytes."""
    for index, task in enumerate(tasks):
        # The task is dumped in a list of its own, which indents it, and the list's brackets are then cut off.
        entry = [{key: getattr(task, key) for key in _TASK_KEYS}]
        try:
            text = orjson.dumps(entry, str, orjson.OPT_INDENT_2).decode("ascii")
        except (UnicodeDecodeError, orjson.JSONEncodeError):
            text = json.dumps(entry, indent=2, default=str)
        print("," if index else "[", text[1:-2], sep="", end="")
    print("\n]")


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
    from appliance.sandbox.create import runtime_for

    sandbox = parse_sandbox_settings(settings or [])
    (task,) = load_tasks(source, format_name, split, revision, [task_id])
    patch_text = read_patch(patch)

    async def grade_in_sandbox() -> Verdict:
        async with runtime_for([task], sandbox, progress_printer()) as runtime:
            return await Grader(runtime).grade_patch(task, patch_text)

    verdict = asyncio.run(grade_in_sandbox())
    if as_json:
        show_json({key: getattr(verdict, key) for key in _VERDICT_KEYS})
    else:
        _show_verdict(verdict)


def _show_verdict(verdict: Verdict) -> None:
    lines = []
    if output := verdict.output.rstrip():
        lines.append(output)
    failed_tests = [f"{outcome}: {test}" for test, outcome in verdict.not_passed.items()]
    lines += failed_tests[:_FAILED_TESTS_SHOWN]
    if verdict.flags:
        lines.append(f"Flags: {', '.join(verdict.flags)}")
    lines.append(f"Reward: {verdict.reward:g}")
    show("\n".join(lines))
