"""Turns a candidate into a row of the task file: runs its tests, writes its statement, and has it admitted."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from appliance.errors import TaskError
from appliance.grading.admission import Admission
from appliance.gym.build.candidates import REVERTED, Candidate, CandidateRejected
from appliance.gym.build.parts import needed_parts, reject_cancelling_edits, split_into_parts
from appliance.gym.build.project_tests import (
    ProjectTests,
    failed_tests,
    file_of_test,
    passed_tests,
    reject_unfinished,
)
from appliance.gym.build.sources.model import LLMBugWriter
from appliance.gym.build.statements.examples import (
    BugTestResults,
    find_examples,
    find_part_examples,
    reject_undefined_name,
    verify_examples,
)
from appliance.gym.build.statements.text import FailingExample, spoilers_of, symptom_text, with_report
from appliance.gym.build.suite import SuiteSource
from appliance.gym.build.survey import ProjectSurvey
from appliance.gym.build.workspace import AgentWorkspace, doctest_files
from appliance.sandbox.workspace.patches import PatchError
from appliance.tasks.made import task_in_environment
from appliance.tasks.starter.source import parse_source

Row = dict[str, Any]

_DUPLICATE = "it repeats another task"
_NOT_ADMITTED = "admission sets it aside"
_FEW_TESTS = 20
"""A bug may always break this many tests, and otherwise up to half of the suite."""


@dataclass
class CandidateValidator:
    """The checks that a candidate of one project must pass to become a task."""

    project_name: str
    task_file: Path
    tests: ProjectTests
    survey: ProjectSurvey
    admission: Admission
    statement_writer: LLMBugWriter | None = None
    duplicate_keys: set[str] = field(default_factory=set)
    """The symptoms and the fixes of the tasks so far. A candidate that has one of them is a duplicate."""

    async def validate(self, candidate: Candidate) -> tuple[Row, list[str]]:
        """Return the candidate's row, and what it adds to `duplicate_keys`. Raises `CandidateRejected`."""
        workspace = AgentWorkspace(self.tests, self.survey, candidate, self._python_files)
        patches = await _make_patches(workspace)
        fix_lines = "".join(line for line in patches["patch"].splitlines(keepends=True) if line[0] in "+-")
        if fix_lines in self.duplicate_keys:
            raise CandidateRejected(_DUPLICATE)

        results = await self._run_with_bug(candidate)
        examples = await self._find_examples(candidate, results)
        symptom = symptom_text(candidate, examples)
        keys = [symptom, fix_lines]
        if not self.duplicate_keys.isdisjoint(keys):
            raise CandidateRejected(_DUPLICATE)
        self.duplicate_keys.update(keys)

        row = self._base_columns(candidate, results.command) | {
            "problem_statement": symptom,
            "example": examples[0].script,
            "FAIL_TO_PASS": results.failing,
            "PASS_TO_PASS": results.passing,
        }
        try:
            await workspace.hide_doctests(self._doctest_files)
            await workspace.hide_tests(results.failing)
            await workspace.hide_tests_outside_the_suite()
            row |= await _make_patches(workspace)
            await self._admit(row, workspace, examples)
        except CandidateRejected:
            self.duplicate_keys.difference_update(keys)
            raise
        return row | await self._report_columns(candidate, symptom), keys

    @cached_property
    def _python_files(self) -> list[str]:
        return self.tests.python_files()

    @cached_property
    def _doctest_files(self) -> list[str]:
        return doctest_files(self.tests)

    async def _find_examples(self, candidate: Candidate, results: BugTestResults) -> list[FailingExample]:
        """Return the examples to show. A bug of several edits must need the fix of each, and show each."""
        suite = SuiteSource(self.tests, self._python_files, results.files)
        if not candidate.is_combined:
            parts = await needed_parts(self.tests, candidate, results) if candidate.kind == REVERTED else []
            return await find_examples(self.tests, candidate, results, suite, parts)
        parts = await split_into_parts(self.tests, candidate, results)
        examples = await find_part_examples(self.tests, candidate, parts, suite)
        await reject_cancelling_edits(self.tests, candidate, results)
        return examples

    async def _report_columns(self, candidate: Candidate, symptom: str) -> Row:
        """Return the statement with a bug report by the bug's author or by `statement_writer`, if one is usable."""
        if candidate.write_report:
            report, author = await candidate.write_report(symptom), candidate.author
        elif self.statement_writer:
            report, author = await self.statement_writer.write_report(symptom), self.statement_writer.model
        else:
            return {}
        statement = with_report(report, symptom, spoilers_of(candidate))
        return {"problem_statement": statement, "statement_by": f"model:{author}"} if statement else {}

    async def _admit(self, row: Row, workspace: AgentWorkspace, examples: Sequence[FailingExample]) -> None:
        """Check the finished task: its examples must reproduce the bug, and a run's admission must accept it."""
        task = task_in_environment(row, self.tests.task)
        try:
            await verify_examples(self.tests.runtime, task, workspace.fix, examples)
        except TaskError as error:
            raise CandidateRejected(_NOT_ADMITTED, error.cause) from None
        decision = await self.admission.decide(task)
        if decision.reason:
            raise CandidateRejected(_NOT_ADMITTED, decision.reason)

    async def _run_with_bug(self, candidate: Candidate) -> BugTestResults:
        """Run the candidate's tests with the bug. It is rejected unless it breaks some of them, but not most."""
        files = {file.path: file for file in (*candidate.setup, *candidate.new_tests)}
        changes = list(files.values())
        command = self.tests.command_for(candidate.test_files)
        # Many bugs loop for ever, so the limit is tight here. Those that are kept get a wide one.
        seconds = 5 + 3 * self._test_seconds(candidate)
        if self.tests.pytest:
            buggy_run, parameters = await self.tests.run_recording_parameters(changes, command, seconds)
        else:
            buggy_run = await self.tests.run(changes, command, seconds)
            parameters = {}
        reject_unfinished(buggy_run)
        failed = set(failed_tests(buggy_run))

        passing_with_fix = self.survey.passing
        if candidate.new_tests and failed:
            fixed_files = files | {file.path: file for file in candidate.fix}
            fixed_run = await self.tests.run(list(fixed_files.values()), command, seconds)
            reject_unfinished(fixed_run)
            passing_with_fix = passed_tests(fixed_run)

        failing = [test for test in passing_with_fix if test in failed]
        if not failing and not buggy_run.result.exit_code:
            raise CandidateRejected("no test sees it")
        if not failing:
            raise CandidateRejected("no test fails before and passes after")
        if len(failing) > max(_FEW_TESTS, len(self.survey.passing) / 2):
            raise CandidateRejected("it breaks most of the tests")
        if not candidate.new_tests:
            reject_undefined_name(buggy_run)

        parametrised_files = {file_of_test(test) for test in failing if "[" in test}
        if parametrised_files and not self.tests.pytest:
            # The user's own command might not find our plug-in.
            our_command = self.tests.pytest_command(parametrised_files)
            _, parameters = await self.tests.run_recording_parameters(changes, our_command, seconds)
        passed = set(passed_tests(buggy_run))
        return BugTestResults(
            files=changes,
            failing=failing,
            passing=[test for test in passing_with_fix if test in passed],
            parameters=parameters,
            command=command,
            seconds=seconds,
        )

    def _test_seconds(self, candidate: Candidate) -> float:
        """Estimate how long the candidate's tests take: the whole suite's time, less that of the files not run."""
        if not self.tests.pytest:
            return self.survey.seconds
        file_seconds = self.survey.file_seconds
        not_run = sum(file_seconds.values()) - sum(file_seconds.get(file, 0) for file in candidate.test_files)
        return max(0.0, self.survey.seconds - not_run)

    def _base_columns(self, candidate: Candidate, test_command: str) -> Row:
        """Return the columns that do not depend on the statement or on the patches."""
        task = self.tests.task
        columns: Row = {
            "format_version": 1,
            "instance_id": f"{self.project_name}.{candidate.name}",
            "repo": self.project_name,
            "origin": candidate.origin,
            "bug": candidate.kind,
            "difficulty": candidate.difficulty,
        }
        if candidate.author:
            columns["bug_by"] = f"model:{candidate.author}"
        return columns | {
            "statement_by": "failure",
            "function": _sole_function(candidate),
            "functions": list(candidate.functions),
            **self._environment_columns(),
            "test_command": test_command,
            "visible_test_command": task.test_command if self.survey.green and not candidate.new_tests else "",
            # In training, many tests share each core.
            "test_timeout": 60 * math.ceil(1 + self._test_seconds(candidate) / 3),
        }

    def _environment_columns(self) -> Row:
        task = self.tests.task
        if not task.repo_path:
            return {"image": task.image, "workdir": task.workdir}
        return {
            "repo_path": str(task.repo_path.relative_to(self.task_file.parent)),
            "install_command": task.install_command,
            "keep_install": True,
        }


def _sole_function(candidate: Candidate) -> str:
    """Return `file.py::name` if the fix changes just one function, which exists before it. Otherwise return nothing."""
    if len(candidate.functions) != 1 or len(candidate.fix) != 1:
        return ""
    path, _, name = candidate.functions[0].partition("::")
    buggy = next(parse_source(file.data) for file in candidate.setup if file.path == path)
    return candidate.functions[0] if buggy and name in buggy.functions else ""


async def _make_patches(workspace: AgentWorkspace) -> dict[str, str]:
    try:
        return await asyncio.to_thread(workspace.patches)
    except (PatchError, OSError):
        raise CandidateRejected("its files make no patch") from None
