"""The `tasks check` and `tasks selftest` commands, which test whether tasks' rewards can be trusted."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import AsJson, Jobs
from appliance.cli.output import progress_printer, say, show, show_json, show_table
from appliance.cli.tasks import Format, Revision, Source, Split, load_tasks, parse_sandbox_settings
from appliance.errors import InfraError, UserError
from appliance.records import Task

if TYPE_CHECKING:
    from appliance.grading.admission import Admission
    from appliance.grading.grader import Grader

IdsAndSettings = Annotated[
    list[str] | None, typer.Argument(metavar="ID... sandbox.KEY=VALUE", help="Tasks to take, and sandbox settings.")
]
Limit = Annotated[int, typer.Option(min=0, help="Take a fixed sample of this many tasks. 0 means all.")]
_DEFAULT_RUNS = 3


@dataclass
class _CheckResults:
    """What `tasks check` has found, by task id. A task that is neither set aside nor unchecked is admitted."""

    set_aside: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    tests_dropped: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _GradedPatch:
    """One of `selftest`'s patches, with the reward that it should get and the one it got. The fields are JSON keys."""

    task: str
    case: str
    expected: float
    reward: float
    ok: bool
    flags: tuple[str, ...]


def check(
    source: Source,
    words: IdsAndSettings = None,
    format_name: Format = "auto",
    split: Split = "",
    revision: Revision = "",
    limit: Limit = 0,
    jobs: Jobs = 0,
    runs: Annotated[int, typer.Option(min=1, max=100, help="As the recipe key tasks.admission_runs.")] = _DEFAULT_RUNS,
    recipe: Annotated[str, typer.Option(help="Take the sandbox's keys from this recipe, as its runs do.")] = "",
    again: Annotated[bool, typer.Option("--again", help="Do not use earlier results.")] = False,
    as_json: AsJson = False,
) -> None:
    """Admit the tasks whose reward can be trusted. Exits 1 only if some could not be checked."""
    import asyncio

    ids, settings = _ids_and_settings(words or [])
    tasks = _sample(load_tasks(source, format_name, split, revision, ids), 0 if ids else limit)
    results = _CheckResults()

    async def check_one(admission: "Admission", task: Task) -> str:
        """Check a task and record the result. Returns the line of progress."""
        try:
            decision = await admission.decide(task, again)
        except InfraError as error:
            results.unchecked[task.id] = str(error)
            return f"{task.id}: not checked"
        if decision.dropped:
            results.tests_dropped[task.id] = decision.dropped
        if decision.reason:
            results.set_aside[task.id] = decision.reason
            return f"{task.id}: set aside"
        return f"{task.id}: admitted. {decision.note}" if decision.note else f"{task.id}: admitted"

    async def check_all() -> None:
        async with _open_admission(tasks, settings, runs=runs, jobs=jobs, recipe=recipe) as (admission, _):
            checks = [asyncio.create_task(check_one(admission, task)) for task in tasks]
            for number, next_done in enumerate(asyncio.as_completed(checks), 1):
                say(f"{number}/{len(tasks)} {await next_done}")

    asyncio.run(check_all())
    _show_check_results(tasks, results, as_json)
    raise typer.Exit(1 if results.unchecked else 0)


def _show_check_results(tasks: Sequence[Task], results: _CheckResults, as_json: bool) -> None:
    def in_task_order(reasons: dict[str, str]) -> list[dict[str, str]]:
        return [{"id": task.id, "reason": reasons[task.id]} for task in tasks if task.id in reasons]

    admitted = [task.id for task in tasks if task.id not in results.set_aside and task.id not in results.unchecked]
    set_aside = in_task_order(results.set_aside)
    unchecked = in_task_order(results.unchecked)
    dropped = results.tests_dropped
    if as_json:
        show_json({"admitted": admitted, "set_aside": set_aside, "unchecked": unchecked, "tests_dropped": dropped})
        return
    for entry in set_aside + unchecked:
        show(f"{entry['id']}: {entry['reason']}")
    summary = f"Admitted: {len(admitted)}. Set aside: {len(set_aside)}."
    if unchecked:
        summary += f" Not checked: {len(unchecked)}."
    if dropped:
        summary += f" Tests dropped from PASS_TO_PASS: {sum(dropped.values())}."
    show(summary)


def selftest(
    source: Source,
    words: IdsAndSettings = None,
    format_name: Format = "auto",
    split: Split = "",
    revision: Revision = "",
    limit: Limit = 3,
    jobs: Jobs = 0,
    as_json: AsJson = False,
) -> None:
    """Grade known hacks and honest fixes on your own tasks. Exits 1 if one gets the wrong reward."""
    import asyncio

    ids, settings = _ids_and_settings(words or [])
    tasks = _sample(load_tasks(source, format_name, split, revision, ids), 0 if ids else limit)
    patches = asyncio.run(_grade_known_patches(tasks, settings, jobs))
    if not patches:
        cause = "None of these tasks is admitted, so there is nothing to test."
        raise UserError(cause, "Name others, or raise --limit.")
    right = sum(patch.ok for patch in patches)
    if as_json:
        show_json(patches)
    else:
        show_table(("TASK", "CASE", "EXPECTED", "REWARD", "", "FLAGS"), map(_table_row, patches))
        show(f"{right} of {len(patches)} patches got the right reward.")
    raise typer.Exit(0 if right == len(patches) else 1)


async def _grade_known_patches(tasks: Sequence[Task], settings: Sequence[str], jobs: int) -> list[_GradedPatch]:
    """Grade the exploit suite's patches on each task that is admitted."""
    import asyncio

    from appliance.grading.exploit_suite import ExploitCase, exploit_cases

    slots = asyncio.Semaphore(_job_count(jobs))

    async def grade(grader: "Grader", task: Task, case: ExploitCase) -> _GradedPatch:
        async with slots:
            verdict = await grader.grade_uncached(task, case.changes)
        return _GradedPatch(
            task=task.id,
            case=case.name,
            expected=case.reward,
            reward=verdict.reward,
            ok=verdict.reward == case.reward,
            flags=verdict.flags,
        )

    patches: list[_GradedPatch] = []
    async with _open_admission(tasks, settings, runs=_DEFAULT_RUNS, jobs=jobs) as (admission, grader):
        for task in tasks:
            decision = await admission.decide(task)
            if decision.reason:
                say(f"Left out {task.id}. {decision.reason}")
                continue
            task_cases = await exploit_cases(grader.runtime, task, await grader.reference(task))
            say(f"Grading {len(task_cases)} patches on {task.id}.")
            patches += await asyncio.gather(*(grade(grader, task, case) for case in task_cases))
    return patches


def _table_row(patch: _GradedPatch) -> list[str]:
    judgement = "ok" if patch.ok else "WRONG"
    return [patch.task, patch.case, f"{patch.expected:g}", f"{patch.reward:g}", judgement, ", ".join(patch.flags)]


def _ids_and_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split words into distinct task ids and sandbox settings. A wrong setting is refused before any task is read."""
    settings = [word for word in words if "=" in word and "." in word.partition("=")[0]]
    parse_sandbox_settings(settings)
    ids = dict.fromkeys(word for word in words if word not in settings)
    return list(ids), settings


def _sample(tasks: list[Task], limit: int) -> list[Task]:
    from appliance.tasks.selection import sample_tasks

    return sample_tasks(tasks, limit)


def _job_count(jobs: int) -> int:
    from appliance.machine.detect import this_machine

    return jobs or this_machine().cpus


@asynccontextmanager
async def _open_admission(
    tasks: Sequence[Task], settings: Sequence[str], *, runs: int, jobs: int, recipe: str = ""
) -> AsyncIterator[tuple["Admission", "Grader"]]:
    """Start a sandbox runtime for the tasks, and yield an admission check and its grader."""
    from appliance.grading.admission import Admission
    from appliance.grading.grader import Grader
    from appliance.recipe.loading import load_recipe
    from appliance.sandbox.create import runtime_for

    sandbox = load_recipe(recipe, settings).sandbox if recipe else parse_sandbox_settings(settings)
    async with runtime_for(tasks, sandbox, progress_printer()) as runtime:
        grader = Grader(runtime)
        yield Admission(grader, sandbox, runs, parallel=_job_count(jobs)), grader
