"""Installs a project, and finds which of its tests pass reliably and which lines they run."""

import re
import shlex
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from appliance.errors import TaskError, UserError
from appliance.grading.run_tests import TestRun
from appliance.grading.setup_files import is_named_as_test
from appliance.gym.build.coverage import CoveredLines, trace_coverage
from appliance.gym.build.diagnosis import (
    left_out_notes,
    no_tests_error,
    refuse_unusable,
    skip_reasons,
    with_skip_reasons,
)
from appliance.gym.build.install import extras_named_in, install_commands, with_extras
from appliance.gym.build.project_tests import (
    NO_FAILURE_EXIT_CODES,
    PYTEST,
    ProjectTests,
    file_of_test,
    is_benchmark,
    is_test_file,
    passed_tests,
)
from appliance.gym.build.suite import names_by_file
from appliance.records import Task
from appliance.sandbox.runtime import Runtime
from appliance.utils.text import one_line

_RUNS = 3
_SUITE_SECONDS = 3600
_SOME_FILES_SECONDS = 300
OTHER_FILES_SECONDS = 20
"""How long the test files outside the suite may take, since they run again for each task."""
# Coverage would displace our tracer, workers would take more cores, and a shuffled order would not repeat.
_PLUG_IN_OFF_SWITCHES = {
    "pytest_cov": "--no-cov",
    "xdist": "-n0",
    "pytest_randomly": "-p no:randomly",
    "pytest_benchmark": "--benchmark-skip",
}
_PRINT_INSTALLED_MODULES = "import importlib.util as u, sys; print(*filter(u.find_spec, sys.argv[1:]))"
_MISSING_DEPENDENCY = re.compile("ModuleNotFoundError|fixture '.*' not found|unrecognized arguments")


@dataclass(frozen=True)
class ProjectSurvey:
    """How a project is installed and tested, which tests pass, and what they cover. The journal stores these fields."""

    install: str
    command: str
    """The command that runs the whole suite."""
    pytest: str
    """The command that takes test files. It is empty if the user gave `command`."""
    passing: list[str]
    green: bool
    """Whether `command` always exited with 0."""
    seconds: float
    file_seconds: dict[str, float]
    lines: CoveredLines
    notes: list[str]
    removed_files: list[str] = field(default_factory=list)
    """The benchmarks and slow test files outside the suite. The agent's copy lacks them, as a bug may break them."""
    other_files: list[str] = field(default_factory=list)
    """The test files that `command` does not run, but that the agent could."""

    def project_tests(self, runtime: Runtime, task: Task, copy: Path | None = None) -> ProjectTests:
        """Return the project of `task`, to be installed and tested as this survey found."""
        task = replace(task, install_command=self.install, test_command=self.command)
        return ProjectTests(runtime, task, self.pytest, copy)


@dataclass(frozen=True)
class _FirstRun:
    """The first run of the whole suite after one install command."""

    tests: ProjectTests
    run: TestRun
    seconds: float


async def survey_project(
    runtime: Runtime, task: Task, install: str | None, tell: Callable[[str], None]
) -> ProjectSurvey:
    """Survey the project of `task`, which has the user's test command or none. Raises `UserError` if it is unusable."""
    project = ProjectTests(runtime, task)
    if not task.test_command and not any(map(is_test_file, project.python_files())):
        raise no_tests_error("No file is named test_*.py or *_test.py, or lies in a folder `tests`.")
    first, install_notes = await _find_install(project, install, tell)
    survey = await _finish_survey(first, install_notes, tell)
    return await _with_tests_outside(survey, first)


async def survey_test_files(project: ProjectTests, files: Collection[str]) -> ProjectSurvey:
    """Survey some test files of a project that needs no install. Raises `UserError` if they are unusable."""
    tests = await _install(project, "")
    command = tests.command_for(files)
    tests = replace(tests, task=replace(tests.task, test_command=command))
    start = time.monotonic()
    run = await tests.run([], command, _SOME_FILES_SECONDS)
    return await _finish_survey(_FirstRun(tests, run, seconds=time.monotonic() - start), [], tell=lambda _: None)


async def _finish_survey(first: _FirstRun, install_notes: list[str], tell: Callable[[str], None]) -> ProjectSurvey:
    """Repeat the first run to find the reliable tests, and trace it."""
    refuse_unusable(first.run)
    tests = first.tests
    runs = [first.run]
    for _ in range(_RUNS - 1):
        runs.append(await tests.run([], tests.task.test_command, _SUITE_SECONDS))
    benchmarks = _benchmark_files(tests)
    passed_by_run = [{test for test in passed_tests(run) if file_of_test(test) not in benchmarks} for run in runs]
    reliable = set.intersection(*passed_by_run)
    if not reliable:
        raise UserError(f"No test passes in all of {_RUNS} runs.", "Make the tests repeatable, with fixed seeds.")

    tell(f"Tests that pass in each of {_RUNS} runs: {len(reliable)}. Finding the lines that they cover.")
    coverage = await trace_coverage(tests, _SUITE_SECONDS)
    notes = left_out_notes(
        first.run,
        flaky=set.union(*passed_by_run) - reliable,
        duplicated=sorted(coverage.duplicated_files & coverage.lines.keys()),
        benchmarks=benchmarks,
    )
    # Tracing has stretched the times.
    scale = min(1.0, first.seconds / (sum(coverage.file_seconds.values()) or 1))
    return ProjectSurvey(
        install=tests.task.install_command,
        command=tests.task.test_command,
        pytest=tests.pytest,
        passing=[test for test in passed_tests(first.run) if test in reliable],
        green=not any(run.result.exit_code for run in runs),
        seconds=first.seconds,
        file_seconds={file: seconds * scale for file, seconds in coverage.file_seconds.items()},
        lines={path: lines for path, lines in coverage.lines.items() if path not in coverage.duplicated_files},
        notes=notes + install_notes,
    )


async def _with_tests_outside(survey: ProjectSurvey, first: _FirstRun) -> ProjectSurvey:
    """Add the test files outside the suite. They grade nothing, but one that a bug breaks would point at it."""
    tests = first.tests
    benchmarks = _unimported(tests, _benchmark_files(tests)) if tests.pytest else []
    files = [path for path in tests.python_files() if is_named_as_test(path) and path not in benchmarks]
    in_suite = names_by_file(first.run.hook_outcomes.tests, files)
    outside = [path for path in files if path not in in_suite]
    survey = replace(survey, removed_files=benchmarks)
    if not outside:
        return survey
    run = await tests.run([], tests.pytest_command(outside), OTHER_FILES_SECONDS)
    if run.result.limit or run.cut_short:
        slow = [path for path in _unimported(tests, outside) if path not in survey.command]
        note = f"The agent's copy lacks the test files outside the suite ({len(slow)}), which are too slow to check."
        needed = [path for path in outside if path not in slow]
        return replace(survey, removed_files=benchmarks + slow, other_files=needed, notes=[*survey.notes, note])
    return replace(survey, other_files=sorted({file_of_test(test) for test in passed_tests(run)} & set(outside)))


async def _find_install(
    project: ProjectTests, install: str | None, tell: Callable[[str], None]
) -> tuple[_FirstRun, list[str]]:
    """Try the user's install command, or ever fuller ones of ours. Returns the best one's test run, and notes."""
    repo = project.task.repo_path
    assert repo
    commands = install_commands(repo) if install is None else [install]
    for command in commands:
        tell(f"Installing: {command or 'nothing is needed'}")
        first = await _run_suite(await _install(project, command), tell)
        if not _MISSING_DEPENDENCY.search(first.run.result.output):
            break

    extras = extras_named_in(repo, _dependency_complaints(first.run)) if install is None else []
    fuller_command = with_extras(command, extras)
    if fuller_command == command:
        return first, []
    tell(f"Installing what skipped or failing tests lack: {fuller_command}")
    try:
        second = await _run_suite(await _install(project, fuller_command), tell)
    except UserError:
        return first, [f"`{fuller_command}` fails, so the tests that need it are left out. --install can replace it."]
    if len(passed_tests(second.run)) > len(passed_tests(first.run)):
        return second, []
    return first, []


async def _install(project: ProjectTests, command: str) -> ProjectTests:
    """Install the project with `command`. Returns its tests, with a pytest command of ours unless the user gave one."""
    task = replace(project.task, install_command=command)
    try:
        async with project.runtime.open(task) as sandbox:
            result = await sandbox.run(shlex.join(["python", "-c", _PRINT_INSTALLED_MODULES, *_PLUG_IN_OFF_SWITCHES]))
    except TaskError as error:
        raise UserError(
            error.cause.replace(f"install_command of {task.id}", f"install `{command}`"),
            "Correct the project, or give --install a command that works, such as 'pip install -e . numpy'. "
            "It has pip's index and the programs in /usr, but no root and none of your credentials.",
        ) from None
    if task.test_command:
        return replace(project, task=task)
    installed = result.output.split()
    options = [option for plug_in, option in _PLUG_IN_OFF_SWITCHES.items() if plug_in in installed]
    options += [shlex.quote(f"--ignore={path}") for path in _benchmark_files(project)]
    pytest = " ".join([PYTEST, *options])
    return replace(project, task=replace(task, test_command=pytest), pytest=pytest)


async def _run_suite(tests: ProjectTests, tell: Callable[[str], None]) -> _FirstRun:
    """Run the whole suite. If pytest finds no test by itself, as in a file tests.py, name the files for it."""
    files = {path for path in tests.python_files() if is_test_file(path) and not path.endswith("conftest.py")}
    files -= set(_benchmark_files(tests))
    named_files = {path for path in files if is_named_as_test(path)}
    for command in dict.fromkeys([tests.task.test_command, tests.command_for(named_files or files)]):
        tell(f"Testing: {one_line(command, 300)}")
        start = time.monotonic()
        run = await tests.run([], with_skip_reasons(command), _SUITE_SECONDS)
        if passed_tests(run) or run.result.exit_code not in NO_FAILURE_EXIT_CODES:
            break
    tests = replace(tests, task=replace(tests.task, test_command=command))
    return _FirstRun(tests, run, seconds=time.monotonic() - start)


def _benchmark_files(tests: ProjectTests) -> list[str]:
    """List the test files that measure speed. If all are named so, the name means something else."""
    test_files = [path for path in tests.python_files() if is_named_as_test(path)]
    benchmarks = [path for path in test_files if is_benchmark(path)]
    return [] if benchmarks == test_files else benchmarks


def _unimported(tests: ProjectTests, files: list[str]) -> list[str]:
    """List those of `files` that the rest of the project does not name, directly or through another of them."""
    left = set(files)
    readers = [path for path in tests.python_files() if path not in left]
    while left and readers:
        code = tests.read_file(readers.pop()).data
        named = {path for path in left if re.search(rb"\b%b\b" % re.escape(Path(path).stem.encode()), code)}
        left -= named
        readers += named
    return sorted(left)


def _dependency_complaints(run: TestRun) -> list[str]:
    """List the texts that may name a missing package: the reasons for skips, and the modules that were not found."""
    missing_modules = re.findall(r"ModuleNotFoundError: No module named '(\w+)", run.result.output)
    return list(skip_reasons(run)) + missing_modules
