"""`tasks check` and `tasks selftest`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import AsJson, progress_lines, say, show, show_json, show_table
from appliance.cli.tasks import Format, Revision, Source, Split, chosen_tasks, only_sandbox_settings
from appliance.errors import InfraError, UserError
from appliance.records import Task

if TYPE_CHECKING:
    from appliance.grading.admission import Admission
    from appliance.grading.grader import Grader

Words = Annotated[
    list[str] | None, typer.Argument(metavar="ID... sandbox.KEY=VALUE", help="Tasks to take, and sandbox settings.")
]
Limit = Annotated[int, typer.Option(min=0, help="Take a fixed sample of this many tasks. 0 means all.")]
Jobs = Annotated[int, typer.Option(min=0, max=1024, help="Sandboxes at once. Default: one for each core.")]
_RUNS = 3


def check(
    source: Source,
    words: Words = None,
    format_name: Format = "auto",
    split: Split = "",
    revision: Revision = "",
    limit: Limit = 0,
    jobs: Jobs = 0,
    runs: Annotated[int, typer.Option(min=1, max=100, help="As the recipe key tasks.admission_runs.")] = _RUNS,
    recipe: Annotated[str, typer.Option(help="Take the sandbox's keys from this recipe, as its runs do.")] = "",
    again: Annotated[bool, typer.Option("--again", help="Do not use earlier results.")] = False,
    as_json: AsJson = False,
) -> None:
    """Admit the tasks whose reward can be trusted. Exits 1 only if some could not be checked."""
    import asyncio

    tasks = _tasks(source, format_name, split, revision, words or [], limit)
    set_aside: dict[str, str] = {}
    unchecked: dict[str, str] = {}
    dropped: dict[str, int] = {}

    async def check_all() -> None:
        async with _admission(tasks, words or [], runs, jobs, recipe) as (admission, _):
            checks = [asyncio.create_task(one(admission, task)) for task in tasks]
            for number, ended in enumerate(asyncio.as_completed(checks), 1):
                say(f"{number}/{len(tasks)} {await ended}")

    async def one(admission: "Admission", task: Task) -> str:
        try:
            decision = await admission.decide(task, again)
            if decision.dropped:
                dropped[task.id] = decision.dropped
            if not decision.reason:
                return f"{task.id}: admitted" + f". {decision.note}" * bool(decision.note)
            set_aside[task.id] = decision.reason
            return f"{task.id}: set aside"
        except InfraError as error:
            unchecked[task.id] = str(error)
            return f"{task.id}: not checked"

    asyncio.run(check_all())
    admitted = [task.id for task in tasks if task.id not in set_aside and task.id not in unchecked]
    lists = {
        name: [{"id": task.id, "reason": reasons[task.id]} for task in tasks if task.id in reasons]
        for name, reasons in (("set_aside", set_aside), ("unchecked", unchecked))
    }
    if as_json:
        show_json({"admitted": admitted, **lists, "tests_dropped": dropped})
    else:
        for entry in (*lists["set_aside"], *lists["unchecked"]):
            show(f"{entry['id']}: {entry['reason']}")
        show(
            f"Admitted: {len(admitted)}. Set aside: {len(set_aside)}."
            + f" Not checked: {len(unchecked)}." * bool(unchecked)
            + f" Tests dropped from PASS_TO_PASS: {sum(dropped.values())}." * bool(dropped)
        )
    raise typer.Exit(1 if unchecked else 0)


def selftest(
    source: Source,
    words: Words = None,
    format_name: Format = "auto",
    split: Split = "",
    revision: Revision = "",
    limit: Limit = 3,
    jobs: Jobs = 0,
    as_json: AsJson = False,
) -> None:
    """Grade known hacks and honest fixes on your own tasks. Exits 1 if one gets the wrong reward."""
    import asyncio

    from appliance.grading.exploit_suite import Case, cases

    tasks = _tasks(source, format_name, split, revision, words or [], limit)
    slots = asyncio.Semaphore(_jobs(jobs))

    async def tried(grader: "Grader", task: Task, case: Case) -> dict[str, object]:
        async with slots:
            verdict = await grader.grade_afresh(task, case.changes)
        facts = {"task": task.id, "case": case.name, "expected": case.reward, "reward": verdict.reward}
        return facts | {"ok": verdict.reward == case.reward, "flags": verdict.flags}

    async def try_all() -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        async with _admission(tasks, words or [], _RUNS, jobs) as (admission, grader):
            for task in tasks:
                if reason := (await admission.decide(task)).reason:
                    say(f"Left out {task.id}. {reason}")
                    continue
                found = await cases(grader.runtime, task, await grader.reference(task))
                say(f"Grading {len(found)} patches on {task.id}.")
                rows += await asyncio.gather(*(tried(grader, task, case) for case in found))
        return rows

    if not (rows := asyncio.run(try_all())):
        raise UserError(
            "None of these tasks is admitted, so there is nothing to test.", "Name others, or raise --limit."
        )
    wrong = sum(not row["ok"] for row in rows)
    if as_json:
        show_json(rows)
    else:
        show_table(("TASK", "CASE", "EXPECTED", "REWARD", "", "FLAGS"), map(_cells, rows))
        show(f"{len(rows) - wrong} of {len(rows)} patches got the right reward.")
    raise typer.Exit(1 if wrong else 0)


def _cells(row: dict[str, object]) -> Sequence[object]:
    flags = row["flags"]
    assert isinstance(flags, tuple)
    return (
        row["task"],
        row["case"],
        f"{row['expected']:g}",
        f"{row['reward']:g}",
        "ok" if row["ok"] else "WRONG",
        ", ".join(flags),
    )


def _is_setting(word: str) -> bool:
    return "=" in word and "." in word.partition("=")[0]


def _tasks(source: str, format_name: str, split: str, revision: str, words: Sequence[str], limit: int) -> list[Task]:
    from appliance.tasks.selection import limited

    only_sandbox_settings([*filter(_is_setting, words)])
    ids = list(dict.fromkeys(word for word in words if not _is_setting(word)))
    return limited(chosen_tasks(source, format_name, split, revision, ids), 0 if ids else limit)


def _jobs(asked: int) -> int:
    from appliance.machine.detect import this_machine

    return asked or this_machine().cpus


@asynccontextmanager
async def _admission(
    tasks: Sequence[Task], words: Sequence[str], runs: int, jobs: int, recipe: str = ""
) -> AsyncIterator[tuple["Admission", "Grader"]]:
    from appliance.grading.admission import Admission
    from appliance.grading.grader import Grader
    from appliance.recipe.loading import load_recipe
    from appliance.sandbox.create import runtime_for

    given = [*filter(_is_setting, words)]
    settings = load_recipe(recipe, given).sandbox if recipe else only_sandbox_settings(given)
    async with runtime_for(tasks, settings, progress_lines()) as runtime:
        grader = Grader(runtime)
        yield Admission(grader, settings, runs, _jobs(jobs)), grader
