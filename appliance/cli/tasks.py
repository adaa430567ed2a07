"""`tasks show` and `tasks grade`."""

from pathlib import Path
from typing import Annotated

import typer

from appliance.cli.output import AsJson, say, show, show_json, show_table
from appliance.errors import UserError

app = typer.Typer(help="Look at tasks, and grade patches.", no_args_is_help=True)
Source = Annotated[str, typer.Argument(help="A task file, or `starter`.")]
Format = Annotated[str, typer.Option("--format", help="As the recipe key tasks.format.")]
_MISSES_SHOWN = 20


@app.command("show")
def show_tasks(source: Source, format_name: Format = "auto", as_json: AsJson = False) -> None:
    """List the tasks as they are understood."""
    from appliance.gym.starter import task_file
    from appliance.tasks.loading import load_tasks

    tasks = load_tasks(task_file(source), format_name)
    if as_json:
        columns = ("id", "split", "image", "repo_path", "test_command", "fail_to_pass", "pass_to_pass")
        return show_json([{column: getattr(task, column) for column in columns} for task in tasks])
    rows = [(task.id, task.split, len(task.fail_to_pass), len(task.pass_to_pass), task.problem[:70]) for task in tasks]
    return show_table(("ID", "SPLIT", "FAIL_TO_PASS", "PASS_TO_PASS", "PROBLEM"), rows)


@app.command()
def grade(
    source: Source,
    task_id: Annotated[str, typer.Argument(metavar="ID")],
    patch: Annotated[Path, typer.Option(help="A unified diff, as `git diff` writes it. It may be empty.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="sandbox.KEY=VALUE")] = None,
    format_name: Format = "auto",
    as_json: AsJson = False,
) -> None:
    """Grade one patch in a fresh sandbox. Exits 0 whatever the reward."""
    import asyncio

    from appliance.grading.grader import Grader
    from appliance.grading.patches import read_patch
    from appliance.gym.starter import task_file
    from appliance.provision.sandbox import temporary_runtime
    from appliance.recipe.loading import sandbox_settings, word_settings
    from appliance.records import Verdict
    from appliance.tasks.loading import load_tasks, task_named

    given = word_settings(settings or [])
    if other := next((key for key in given if not key.startswith("sandbox.")), None):
        raise UserError(f"{other} has no effect on grading.", "Give only sandbox keys.")
    limits, task, text = (
        sandbox_settings(given),
        task_named(load_tasks(task_file(source), format_name), task_id),
        read_patch(patch),
    )

    async def graded() -> Verdict:
        async with temporary_runtime(limits, lambda detail, *_: say(detail)) as runtime:
            return await Grader(runtime).grade_patch(task, text)

    verdict = asyncio.run(graded())
    if as_json:
        return show_json(
            {name: getattr(verdict, name) for name in ("reward", "flags", "parts", "not_passed", "output")}
        )
    misses = [f"{outcome}: {test}" for test, outcome in verdict.not_passed.items()]
    lines = [verdict.output.rstrip(), *misses[:_MISSES_SHOWN], verdict.flags and f"Flags: {', '.join(verdict.flags)}"]
    return show("\n".join([*map(str, filter(None, lines)), f"Reward: {verdict.reward:g}"]))
