"""From a candidate to a row of the task file: run its tests, describe it, and have it admitted."""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from appliance.errors import TaskError
from appliance.grading.admission import Admission
from appliance.grading.outcomes import PASSED
from appliance.grading.run_tests import TestRun
from appliance.gym.build.candidates import Candidate, Unfit
from appliance.gym.build.llm_writer import LLMBugWriter
from appliance.gym.build.project_tests import PYTEST, ProjectTests, tests_with
from appliance.gym.build.reproduction import Failures, examples_of, prove
from appliance.gym.build.statements import Example, secrets_of, statement
from appliance.gym.build.survey import Coverage
from appliance.gym.build.workspace import Workspace, doctest_files, suite_of
from appliance.sandbox.workspace.patches import PatchError
from appliance.tasks.formats.own_format import OwnFormat
from appliance.tasks.starter.source import parse_source

Row = dict[str, Any]

DUPLICATE = "it repeats another task"
_FEW_TESTS = 20
_UNDEFINED_NAME = re.compile(r"(?m)^(E +)?(NameError|UnboundLocalError)\b")


@dataclass
class CandidateValidator:
    """Tries the candidates of one project."""

    project: str
    out: Path
    bench: ProjectTests
    survey: Coverage
    admission: Admission
    describer: LLMBugWriter | None
    seen: set[str] = field(default_factory=set)
    """The symptoms and the fixes of the tasks so far."""

    async def row(self, candidate: Candidate) -> tuple[Row, list[str]]:
        """The row, and what it adds to `seen`. Raises `Unfit`."""
        workspace = Workspace(self.bench, self.survey, candidate, self._python_files)
        fix = "".join(line for line in (await _patches(workspace))["patch"].splitlines(True) if line[0] in "+-")
        if fix in self.seen:
            raise Unfit(DUPLICATE)
        failures = await self._failures(candidate)
        suite = suite_of(self.bench, self._python_files, failures.files)
        examples = await examples_of(self.bench, candidate, failures, suite)
        secrets = secrets_of(candidate)
        symptom = "\n\n".join(statement(each, secrets) for each in examples)
        marks = [symptom, fix]
        if not self.seen.isdisjoint(marks):
            raise Unfit(DUPLICATE)
        self.seen.update(marks)
        row = self._columns(candidate, failures.command) | {
            "problem_statement": symptom,
            "example": examples[0].script,
            "FAIL_TO_PASS": failures.failing,
            "PASS_TO_PASS": failures.passing,
        }
        try:
            await workspace.hide_doctests(self._doctest_files)
            await workspace.hide_tests(failures.failing)
            row |= await _patches(workspace)
            await self._admit(row, workspace, examples)
        except Unfit:
            self.seen.difference_update(marks)
            raise
        if self.describer and (written := await self.describer.statement(symptom, secrets)):
            row |= {"problem_statement": written, "statement_by": f"model:{self.describer.model}"}
        return row, marks

    @cached_property
    def _python_files(self) -> list[str]:
        return self.bench.python_files()

    @cached_property
    def _doctest_files(self) -> list[str]:
        return doctest_files(self.bench)

    async def _admit(self, row: Row, workspace: Workspace, examples: Sequence[Example]) -> None:
        task = OwnFormat().task(row, self.out)
        try:
            await prove(self.bench.runtime, task, workspace.fix, examples)
        except TaskError as error:
            raise Unfit("admission sets it aside", error.cause) from None
        if reason := (await self.admission.decide(task)).reason:
            raise Unfit("admission sets it aside", reason)

    async def _failures(self, candidate: Candidate) -> Failures:
        bench = self.bench
        files = {each.path: each for each in (*candidate.setup, *candidate.new_tests)}
        changes = list(files.values())
        command = bench.command(candidate.test_files)
        # Many bugs loop for ever, so the limit is tight here. Those that are kept get a wide one.
        seconds = 5 + 3 * self._seconds(candidate)
        if bench.pytest:
            broken, parameters = await bench.run_noting_parameters(changes, command, seconds)
        else:
            broken, parameters = await bench.run(changes, command, seconds), {}
        failed = set(tests_with(_finished(broken), "failed", "error"))
        good = self.survey.passing
        if candidate.new_tests and failed:
            fixed = files | {each.path: each for each in candidate.fix}
            good = tests_with(_finished(await bench.run(list(fixed.values()), command, seconds)), PASSED)
        failing = [test for test in good if test in failed]
        if not failing:
            raise Unfit("no test sees it" if not broken.result.exit_code else "no test fails before and passes after")
        if len(failing) > max(_FEW_TESTS, len(self.survey.passing) / 2):
            raise Unfit("it breaks most of the tests")
        if not candidate.new_tests and _UNDEFINED_NAME.search(broken.result.output):
            raise Unfit("it only leaves a name undefined")
        parametrised = {test.partition("::")[0] for test in failing if "[" in test}
        if parametrised and not bench.pytest:
            # The user's own command might not find our plug-in.
            own = replace(bench, pytest=PYTEST).command(parametrised)
            _, parameters = await bench.run_noting_parameters(changes, own, seconds)
        passed = set(tests_with(broken, PASSED))
        return Failures(changes, failing, [test for test in good if test in passed], parameters, command, seconds)

    def _seconds(self, candidate: Candidate) -> float:
        times = self.survey.file_seconds
        left_out = sum(times.values()) - sum(times.get(file, 0) for file in candidate.test_files)
        return max(0.0, self.survey.seconds - (left_out if self.bench.pytest else 0))

    def _columns(self, candidate: Candidate, command: str) -> Row:
        task, (first, *others) = self.bench.task, candidate.functions
        assert task.repo_path
        path, _, name = first.partition("::")
        before = next(parse_source(each.data) for each in candidate.setup if each.path == path)
        alone = not others and len(candidate.fix) == 1 and before and name in before.functions
        return {
            "format_version": 1,
            "instance_id": f"{self.project}.{candidate.name}",
            "repo": self.project,
            "origin": candidate.origin,
            "bug": candidate.kind,
            **({"bug_by": f"model:{candidate.author}"} if candidate.author else {}),
            "statement_by": "failure",
            "function": first if alone else "",
            "functions": list(candidate.functions),
            "repo_path": str(task.repo_path.relative_to(self.out.parent)),
            "install_command": task.install_command,
            "keep_install": True,
            "test_command": command,
            "visible_test_command": task.test_command if self.survey.green and not candidate.new_tests else "",
            # In training, many tests share each core.
            "test_timeout": 60 * math.ceil(1 + self._seconds(candidate) / 3),
        }


def _finished(run: TestRun) -> TestRun:
    if run.result.limit or run.cut_short:
        raise Unfit("its tests hang or crash")
    return run


async def _patches(workspace: Workspace) -> dict[str, str]:
    try:
        return await asyncio.to_thread(workspace.patches)
    except (PatchError, OSError):
        raise Unfit("its files make no patch") from None
