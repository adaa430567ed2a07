"""Installs a project, and finds which of its tests pass reliably and what they cover."""

import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from appliance.errors import TaskError, UserError
from appliance.grading.outcomes import PASSED
from appliance.grading.run_tests import TestRun
from appliance.grading.setup_files import named_as_test
from appliance.gym.build.coverage import traced_lines
from appliance.gym.build.install_command import extras_named_in, install_commands, with_extras
from appliance.gym.build.project_tests import PYTEST, ProjectTests, is_benchmark, is_test_file, tests_with
from appliance.gym.build.skips import skip_note, skip_reasons, with_skip_reasons
from appliance.records import Task
from appliance.sandbox.runtime import Runtime
from appliance.utils.text import one_line, printable

_RUNS, _SUITE_SECONDS = 3, 3600
# Coverage would displace our tracer, workers would take more cores, and a shuffled order would not repeat.
_QUIETED = {
    "pytest_cov": "--no-cov",
    "xdist": "-n0",
    "pytest_randomly": "-p no:randomly",
    "pytest_benchmark": "--benchmark-skip",
}
_PRESENT = "import importlib.util as u, sys; print(*filter(u.find_spec, sys.argv[1:]))"
_OWN_COMMANDS = "or give --install and --test the commands that work for you."


@dataclass(frozen=True)
class Coverage:
    install: str
    command: str
    pytest: str
    passing: list[str]
    green: bool
    """Whether `command` always exited with 0."""
    seconds: float
    file_seconds: dict[str, float]
    lines: dict[str, dict[str, list[int]]]
    """By source file and by test file: the lines that ran."""
    notes: list[str]

    def bench(self, runtime: Runtime, task: Task) -> ProjectTests:
        return ProjectTests(
            runtime, replace(task, install_command=self.install, test_command=self.command), self.pytest
        )


async def surveyed(runtime: Runtime, task: Task, install: str | None, tell: Callable[[str], None]) -> Coverage:
    """`task` has the user's test command, or none."""
    assert task.repo_path
    if not task.test_command and not any(map(is_test_file, ProjectTests(runtime, task).python_files())):
        raise _no_tests("No file is named test_*.py or *_test.py, or lies in a folder `tests`.")
    for command in install_commands(task.repo_path) if install is None else [install]:
        tell(f"Installing: {command or 'nothing is needed'}")
        bench = await _installed(ProjectTests(runtime, replace(task, install_command=command)))
        bench, first, seconds = await _first_run(bench, tell)
        if not re.search("ModuleNotFoundError|fixture '.*' not found|unrecognized arguments", first.result.output):
            break
    extra_notes = []
    extras = extras_named_in(task.repo_path, _complaints(first)) if install is None else []
    if (fuller := with_extras(command, extras)) != command:
        tell(f"Installing what skipped or failing tests lack: {fuller}")
        try:
            with_more = await _installed(ProjectTests(runtime, replace(task, install_command=fuller)))
            second = await _first_run(with_more, tell)
            if len(tests_with(second[1], PASSED)) > len(tests_with(first, PASSED)):
                bench, first, seconds = second
        except UserError:
            extra_notes.append(f"`{fuller}` fails, so the tests that need it are left out. --install can replace it.")
    _refuse_unusable(first)
    runs = [first] + [await bench.run([], bench.task.test_command, _SUITE_SECONDS) for _ in range(_RUNS - 1)]
    benchmarks = _benchmarks(bench)
    passed = [{test for test in tests_with(run, PASSED) if test.partition("::")[0] not in benchmarks} for run in runs]
    if not (reliable := set.intersection(*passed)):
        raise UserError(f"No test passes in all of {_RUNS} runs.", "Make the tests repeatable, with fixed seeds.")
    tell(f"Tests that pass in each of {_RUNS} runs: {len(reliable)}. Finding the lines that they cover.")
    lines, traced, copied = await traced_lines(bench, _SUITE_SECONDS)
    notes = _notes(first, set.union(*passed) - reliable, sorted(copied & lines.keys()), benchmarks)
    # Tracing has stretched the times.
    scale = min(1.0, seconds / (sum(traced.values()) or 1))
    return Coverage(
        bench.task.install_command,
        bench.task.test_command,
        bench.pytest,
        [test for test in tests_with(first, PASSED) if test in reliable],
        not any(run.result.exit_code for run in runs),
        seconds,
        {file: each * scale for file, each in traced.items()},
        {path: each for path, each in lines.items() if path not in copied},
        notes + extra_notes,
    )


async def _installed(bench: ProjectTests) -> ProjectTests:
    try:
        async with bench.runtime.open(bench.task) as sandbox:
            present = (await sandbox.run(shlex.join(["python", "-c", _PRESENT, *_QUIETED]))).output.split()
    except TaskError as error:
        raise UserError(
            error.cause.replace(f"install_command of {bench.task.id}", f"install `{bench.task.install_command}`"),
            "Correct the project, or give --install a command that works, such as 'pip install -e . numpy'. "
            "It has pip's index and the programs in /usr, but no root and none of your credentials.",
        ) from None
    if bench.task.test_command:
        return bench
    options = [option for name, option in _QUIETED.items() if name in present]
    options += [shlex.quote(f"--ignore={path}") for path in _benchmarks(bench)]
    pytest = " ".join([PYTEST, *options])
    return ProjectTests(bench.runtime, replace(bench.task, test_command=pytest), pytest)


def _benchmarks(bench: ProjectTests) -> list[str]:
    """The test files that measure speed. If all are named so, the name means something else."""
    tests = [path for path in bench.python_files() if named_as_test(path)]
    return [] if all(map(is_benchmark, tests)) else [*filter(is_benchmark, tests)]


def _complaints(run: TestRun) -> list[str]:
    return [*skip_reasons(run), *re.findall(r"ModuleNotFoundError: No module named '(\w+)", run.result.output)]


async def _first_run(bench: ProjectTests, tell: Callable[[str], None]) -> tuple[ProjectTests, TestRun, float]:
    # pytest does not look into files such as tests.py by itself.
    others = [path for path in bench.python_files() if is_test_file(path) and not path.endswith("conftest.py")]
    others = sorted(set(others) - set(_benchmarks(bench)))
    for command in dict.fromkeys([bench.task.test_command, bench.command([*filter(named_as_test, others)] or others)]):
        tell(f"Testing: {one_line(command, 300)}")
        began = time.monotonic()
        run = await bench.run([], with_skip_reasons(command), _SUITE_SECONDS)
        if tests_with(run, PASSED) or run.result.exit_code not in (0, 5):
            break
    return replace(bench, task=replace(bench.task, test_command=command)), run, time.monotonic() - began


def _refuse_unusable(run: TestRun) -> None:
    ending = printable(run.result.output[-1500:]).strip()
    if limit := run.result.limit:
        raise UserError(
            f"The tests passed the sandbox's {limit} limit. They ended with:\n{ending}",
            "Give --test a command that runs a quicker or smaller part of them.",
        )
    if tests_with(run, PASSED):
        return
    if not run.runner_seen:
        raise UserError(
            f"The test command ran neither pytest nor unittest. It said:\n{ending}",
            "Give --test a command that runs one of them, such as 'python -m pytest tests'.",
        )
    if run.result.exit_code in (0, 5):
        raise _no_tests(f"The runner found none but doctests and skipped ones. It said:\n{ending}")
    raise UserError(
        f"No test passes. {_first_cause(run)}\nThe tests ended with:\n{ending}",
        f"Make them pass without a network, {_OWN_COMMANDS}",
    )


def _no_tests(why: str) -> UserError:
    return UserError(
        f"The project has no tests, and tests are what give the reward. {why}",
        "Write some, or name them with --test. A source distribution may lack the tests that its repository has.",
    )


def _first_cause(run: TestRun) -> str:
    found = re.search(r"(?m)^E  +(.+)|^(\w+(?:Error|Exception)\b(?! while importing).*)", run.result.output)
    return f"The first error is `{one_line(found[1] or found[2])}`." if found else ""


def _notes(first: TestRun, flaky: set[str], copied: list[str], benchmarks: list[str]) -> list[str]:
    failing = [test for test in tests_with(first, "failed", "error") if test not in flaky]
    broken = re.findall(r"(?m)^_* ?ERROR collecting (\S+)", first.result.output)
    fix = f"{_first_cause(first)} To use them, make them pass without a network, {_OWN_COMMANDS}"
    kinds = [
        (failing, "tests that fail already", fix),
        (broken, "test files that do not load", fix),
        (sorted(flaky), "tests that pass only sometimes", ""),
        (benchmarks, "files of benchmarks", ""),
        (copied, "files of which the sandbox holds a second copy, which would show the fix", ""),
    ]
    notes = [
        f"Left out: {what} ({len(names)}), such as {one_line(names[0])}. {advice}".strip()
        for names, what, advice in kinds
        if names
    ]
    skipped = skip_reasons(first)
    return [*notes, skip_note(skipped)] if skipped else notes
