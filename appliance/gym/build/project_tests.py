"""Runs a project's tests in its own environment, on any state of its files."""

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

from appliance.grading.run_tests import TamperPolicy, TestRun, run_tests
from appliance.grading.setup_files import folders_named_for_tests, named_as_test
from appliance.records import FileChange, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.workspace.patches import found_in
from appliance.tasks.starter.source import Source, parse_source

PYTEST = "python -m pytest -q --tb=short --maxfail=0 --continue-on-collection-errors"
_GUEST_SECONDS = 300
_BENCHMARK = re.compile(r"(?i)(^|[/_])(bench|benchmarks?|benchmarking|perf)(/|\.py$)|(^|/)(test_)?bench(marks?)?_")


def is_test_file(path: str) -> bool:
    return named_as_test(path) or path.rpartition("/")[2] == "conftest.py" or bool(folders_named_for_tests(path, False))


def is_benchmark(path: str) -> bool:
    """Whether a test file is named as one that measures speed."""
    return bool(_BENCHMARK.search(path))


@dataclass(frozen=True)
class ProjectTests:
    runtime: Runtime
    task: Task
    """The project as it is, with the command that runs all its tests."""
    pytest: str = ""
    """The command that takes test files. Empty where the user gave one, which is always run whole."""

    def command(self, files: Collection[str]) -> str:
        return f"{self.pytest} {shlex.join(sorted(files))}" if self.pytest and files else self.task.test_command

    async def run(self, changes: Sequence[FileChange], command: str, seconds: float) -> TestRun:
        async with self.runtime.open(self.task) as sandbox:
            await sandbox.apply(changes)
            task = replace(self.task, test_command=command, test_timeout=seconds)
            return await run_tests(sandbox, task, TamperPolicy("watch", ()))

    async def run_noting_parameters(
        self, changes: Sequence[FileChange], command: str, seconds: float
    ) -> tuple[TestRun, dict[str, Any]]:
        """Also returns the arguments of the parametrised tests that fail. `command` must keep PYTHONPATH."""
        async with self.runtime.open(self.task) as sandbox:
            await sandbox.apply(changes)
            side = shlex.quote(await sandbox.side_folder({"guest.zip": _guest()}))
            plug_in = f"PYTHONPATH={side}/guest.zip PYTEST_PLUGINS=appliance_gym.parameters"
            command = f"export {plug_in} APPLIANCE_PARAMETERS={side}/answer\n{command}"
            task = replace(self.task, test_command=command, test_timeout=seconds)
            run = await run_tests(sandbox, task, TamperPolicy("watch", ()))
            return run, await _answer(sandbox, side) or {}

    async def ask_guest(
        self, changes: Sequence[FileChange], versions: Mapping[str, Sequence[FileChange]], job: str, **arguments: object
    ) -> Any:
        """Run a job of `guest/`, which switches between `versions` of some files. None if it gives no answer."""
        files = {
            name: {each.path: each.data.decode("latin-1") if each.mode else None for each in version}
            for name, version in versions.items()
        }
        request = json.dumps({"job": job, "versions": files, "arguments": arguments}).encode()
        async with self.runtime.open(self.task) as sandbox:
            await sandbox.apply(changes)
            side = shlex.quote(await sandbox.side_folder({"guest.zip": _guest(), "request": request}))
            command = f"PYTHONPATH={side}/guest.zip python -m appliance_gym {side}/request {side}/answer"
            await sandbox.run(f"{command} </dev/null >/dev/null 2>&1", _GUEST_SECONDS)
            return await _answer(sandbox, side)

    def file(self, path: str) -> FileChange:
        assert self.task.repo_path
        return found_in(self.task.repo_path.resolve(), path)

    def source(self, path: str) -> Source | None:
        file = self.file(path)
        return parse_source(file.data) if file.mode & 0o777 else None

    def python_files(self) -> list[str]:
        return self.files("*.py")

    def files(self, pattern: str) -> list[str]:
        repo = self.task.repo_path
        assert repo
        names = (os.path.relpath(path, repo) for path in repo.rglob(pattern))
        return sorted(name for name in names if _plain(name) and not name.startswith(".git/"))


@cache
def _guest() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path in Path(__file__).with_name("guest").glob("*.py"):
            archive.writestr(f"appliance_gym/{path.name}", path.read_bytes())
    return data.getvalue()


async def _answer(sandbox: Sandbox, side: str) -> Any:
    try:
        return json.loads((await sandbox.run(f"cat {side}/answer")).output)
    except ValueError:
        return None


def _plain(name: str) -> bool:
    """Such a name survives JSON and a command line."""
    return name.isprintable() and not name.startswith("-")


def tests_with(run: TestRun, *outcomes: str) -> list[str]:
    """Without doctests: they lie in the files that a fix may change."""
    found = (test for test, outcome in run.witnessed.tests.items() if outcome in outcomes)
    return [test for test in found if "::" not in test or _is_function(test)]


def _is_function(test: str) -> bool:
    file, _, name = test.partition("::")
    module = file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
    name = name.partition("[")[0]
    return file.endswith(".py") and "." not in name and (name != module or named_as_test(file))
