"""Runs a project's tests in its own environment, on any state of its files, and reads the results."""

import io
import json
import os
import re
import shlex
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from appliance.grading.outcomes import PASSED
from appliance.grading.run_tests import TamperPolicy, TestRun, run_tests
from appliance.grading.setup_files import folders_named_for_tests, is_named_as_test
from appliance.gym.build.candidates import CandidateRejected
from appliance.records import FileChange, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.workspace.patches import read_file_in
from appliance.tasks.starter.source import PythonSource, parse_source
from appliance.utils.text import without_escape_sequences

PYTEST = "python -m pytest -q --tb=short --maxfail=0 --continue-on-collection-errors"
NO_FAILURE_EXIT_CODES = (0, 5)
"""pytest exits with 5 if it finds no test."""
GUEST_FOLDER = Path(__file__).with_name("guest")
_GUEST_SECONDS = 300
_BENCHMARK = re.compile(r"(?i)(^|[/_])(bench|benchmarks?|benchmarking|perf)(/|\.py$)|(^|/)(test_)?bench(marks?)?_")


@dataclass(frozen=True)
class ProjectTests:
    """A project's files and test suite. Each run gets a fresh sandbox, with the given changes applied."""

    runtime: Runtime
    task: Task
    """The project as it is, with the command that runs all its tests."""
    pytest: str = ""
    """The command that takes test files. It is empty if the user gave a command, which is always run whole."""
    copy: Path | None = None
    """The project's files on this machine, if `task` has an image in place of a folder."""

    @property
    def folder(self) -> Path:
        folder = self.copy or self.task.repo_path
        assert folder
        return folder

    def command_for(self, files: Collection[str]) -> str:
        """Return the command that runs these test files, or the whole suite if they cannot be chosen."""
        return f"{self.pytest} {shlex.join(sorted(files))}" if self.pytest and files else self.task.test_command

    def pytest_command(self, files: Collection[str]) -> str:
        """Return a pytest command of ours for these test files, even if the user gave another."""
        return replace(self, pytest=self.pytest or PYTEST).command_for(files)

    async def run(self, changes: Sequence[FileChange], command: str, seconds: float) -> TestRun:
        async with self.runtime.open(self.task) as sandbox:
            await sandbox.apply(changes)
            return await self._run_in(sandbox, command, seconds)

    async def run_recording_parameters(
        self, changes: Sequence[FileChange], command: str, seconds: float
    ) -> tuple[TestRun, dict[str, Any]]:
        """Run tests, and also return the arguments of the failing parametrised ones. `command` must keep PYTHONPATH."""
        async with self.runtime.open(self.task) as sandbox:
            await sandbox.apply(changes)
            side_folder = shlex.quote(await sandbox.create_side_folder({"guest.zip": _guest_archive()}))
            plug_in = f"PYTHONPATH={side_folder}/guest.zip PYTEST_PLUGINS=appliance_gym.parameters"
            command = f"export {plug_in} APPLIANCE_PARAMETERS={side_folder}/answer\n{command}"
            run = await self._run_in(sandbox, command, seconds)
            return run, await _read_answer(sandbox, side_folder) or {}

    async def run_guest_job(
        self, changes: Sequence[FileChange], versions: Mapping[str, Sequence[FileChange]], job: str, **arguments: object
    ) -> Any:
        """Run a job of `guest/`, which switches between `versions` of some files. Returns its answer, or None."""
        contents = {
            name: {file.path: file.data.decode("latin-1") if file.mode else None for file in files}
            for name, files in versions.items()
        }
        request = json.dumps({"job": job, "versions": contents, "arguments": arguments}).encode()
        async with self.runtime.open(self.task) as sandbox:
            await sandbox.apply(changes)
            side_folder = shlex.quote(
                await sandbox.create_side_folder({"guest.zip": _guest_archive(), "request": request})
            )
            guest = f"PYTHONPATH={side_folder}/guest.zip python -m appliance_gym"
            command = f"{guest} {side_folder}/request {side_folder}/answer </dev/null >/dev/null 2>&1"
            await sandbox.run(command, _GUEST_SECONDS)
            return await _read_answer(sandbox, side_folder)

    def read_file(self, path: str) -> FileChange:
        return read_file_in(self.folder.resolve(), path)

    def read_source(self, path: str) -> PythonSource | None:
        file = self.read_file(path)
        return parse_source(file.data) if is_regular_file(file) else None

    def python_files(self) -> list[str]:
        return self.list_files("*.py")

    def list_files(self, pattern: str) -> list[str]:
        paths = (os.path.relpath(path, self.folder) for path in self.folder.rglob(pattern))
        return sorted(path for path in paths if _is_safe_path(path) and not path.startswith(".git/"))

    async def _run_in(self, sandbox: Sandbox, command: str, seconds: float) -> TestRun:
        task = replace(self.task, test_command=command, test_timeout=seconds)
        run = await run_tests(sandbox, task, TamperPolicy("watch", ()))
        # A project's settings may force colours, which would hide the lines that are looked for.
        return replace(run, result=replace(run.result, output=without_escape_sequences(run.result.output)))


def is_test_file(path: str) -> bool:
    return (
        is_named_as_test(path) or path.rpartition("/")[2] == "conftest.py" or bool(folders_named_for_tests(path, False))
    )


def is_benchmark(path: str) -> bool:
    """Whether a test file is named as one that measures speed."""
    return bool(_BENCHMARK.search(path))


def is_regular_file(file: FileChange) -> bool:
    """Whether the file exists and is no link."""
    return bool(file.mode & 0o777)


def is_utf8(file: FileChange) -> bool:
    return file.data.decode(errors="replace").encode() == file.data


def file_of_test(test: str) -> str:
    """Return the file in a pytest id such as `tests/test_a.py::test_b`."""
    return test.partition("::")[0]


def tests_with(run: TestRun, *outcomes: str) -> list[str]:
    """List the tests with one of these outcomes. Doctests are left out, as they lie in files that a fix may change."""
    tests = (test for test, outcome in run.hook_outcomes.tests.items() if outcome in outcomes)
    return [test for test in tests if "::" not in test or _is_test_function(test)]


def passed_tests(run: TestRun) -> list[str]:
    return tests_with(run, PASSED)


def failed_tests(run: TestRun) -> list[str]:
    return tests_with(run, "failed", "error")


def unloadable_files(run: TestRun) -> list[str]:
    """List the test files that pytest could not collect."""
    return re.findall(r"(?m)^_* ?ERROR collecting (\S+)", run.result.output)


def reject_unfinished(run: TestRun) -> None:
    """Raise `CandidateRejected` if the tests hit a limit of the sandbox, or if their runner died."""
    if run.result.limit or run.cut_short:
        raise CandidateRejected("its tests hang or crash")


def _is_test_function(test: str) -> bool:
    """Whether a pytest id names a function. That of a doctest names a text file, a module or a dotted path."""
    file, _, name = test.partition("::")
    module = file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
    name = name.partition("[")[0]
    return file.endswith(".py") and "." not in name and (name != module or is_named_as_test(file))


def _is_safe_path(path: str) -> bool:
    """Whether the path survives JSON and a command line."""
    return path.isprintable() and not path.startswith("-")


@cache
def _guest_archive() -> bytes:
    """Return `guest/` as a zip file that holds the package `appliance_gym`."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path in GUEST_FOLDER.glob("*.py"):
            archive.writestr(f"appliance_gym/{path.name}", path.read_bytes())
    return data.getvalue()


async def _read_answer(sandbox: Sandbox, side_folder: str) -> Any:
    result = await sandbox.run(f"cat {side_folder}/answer")
    try:
        return json.loads(result.output)
    except ValueError:
        return None
