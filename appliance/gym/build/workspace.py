"""The agent's copy of a project: with the bug, and without any test or doctest that points at it."""

import ast
import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from appliance.grading.run_tests import TestRun
from appliance.gym.build.candidates import REMOVED_BODY, Candidate, CandidateRejected
from appliance.gym.build.doctest_removal import without_doctests
from appliance.gym.build.project_tests import (
    NO_FAILURE_EXIT_CODES,
    ProjectTests,
    failed_tests,
    file_of_test,
    is_regular_file,
    is_test_file,
    is_utf8,
    passed_tests,
    reject_unfinished,
    unloadable_files,
)
from appliance.gym.build.suite import SuiteSource, names_by_file
from appliance.gym.build.survey import OTHER_FILES_SECONDS, ProjectSurvey
from appliance.records import FileChange
from appliance.sandbox.workspace.patches import difference
from appliance.tasks.starter.source import FunctionNode, PythonSource, parse_source

_MAY_HOLD_DOCTESTS = re.compile(
    r"(?!.*\.egg-info/)(.*\.(py|doctest|te?xt|re?st|r?md|markdown|mdx|qmd|adoc|org)|(.*/)?README|PKG-INFO)",
    re.IGNORECASE,
)
_MAX_ROUNDS = 3
_QUICK_SUITE_SECONDS = 5
"""A slower suite is checked only in the test files that run the faulty function."""
_TEST_STAYS = "a test that it fails cannot be taken out"


class AgentWorkspace:
    """The files that a task's agent starts from, its fix, and its hidden tests, as changes to the project."""

    def __init__(
        self, tests: ProjectTests, survey: ProjectSurvey, candidate: Candidate, python_files: Sequence[str]
    ) -> None:
        self._tests = tests
        self._survey = survey
        self._candidate = candidate
        self._python_files = python_files
        self._start_files = {file.path: file for file in candidate.setup}
        self._fixed_files = {file.path: file for file in candidate.fix}
        self._hidden_files = {file.path: file for file in candidate.new_tests}
        """The test files as the grader gets them."""
        self._keeps_broken_doctests = False

    @property
    def fix(self) -> list[FileChange]:
        return list(self._fixed_files.values())

    def patches(self) -> dict[str, str]:
        """Return the three patches of the task, by their columns."""
        start = self._start_files
        return {
            "setup_patch": difference(map(self._tests.read_file, start), start.values()),
            "patch": difference((start[path] for path in self._fixed_files), self._fixed_files.values()),
            "test_patch": difference((start[path] for path in self._hidden_files), self._hidden_files.values()),
        }

    async def hide_doctests(self, project_doctest_files: Sequence[str]) -> None:
        """Take out the doctests that the bug breaks. They also go from the fix, so that it only mends the bug.

        Those in the docstring of a removed body stay, since they say what is to be written.
        """
        paths = sorted({*project_doctest_files, *self._start_files})
        paths = [path for path in paths if _has_doctests(self._start_file(path))]
        # Taking one example out can change what the next ones do.
        for _ in range(_MAX_ROUNDS):
            if not paths:
                return
            versions = {"bug": [self._start_files[path] for path in self._fixed_files], "fix": self.fix}
            changes = list(self._start_files.values())
            broken_lines = await self._tests.run_guest_job(changes, versions, "doctests", files=paths)
            if broken_lines is None:
                raise CandidateRejected("its tests hang or crash")
            for path, lines in broken_lines.items():
                kept = set(self._kept_docstring_lines(path)).intersection(lines)
                self._keeps_broken_doctests |= bool(kept)
                broken_lines[path] = [line for line in lines if line not in kept]
            paths = [path for path in paths if broken_lines.get(path)]
            for path in paths:
                self._remove_doctests(path, broken_lines[path])
        if paths:
            raise CandidateRejected(_TEST_STAYS)

    async def hide_tests(self, failing: Collection[str]) -> None:
        """Take out the tests that are known to fail, and then those that a run of the rest shows to fail."""
        if not self._candidate.new_tests:
            self._remove_tests(failing)
        for _ in range(_MAX_ROUNDS):
            revealing = await self._find_revealing_tests()
            if not revealing:
                return
            if not self._remove_tests(revealing):
                break
        raise CandidateRejected(_TEST_STAYS)

    async def hide_tests_outside_the_suite(self) -> None:
        """Take out the files that are too slow to check, and those of the other tests that the bug breaks."""
        for path in self._survey.removed_files:
            if path not in self._start_files and is_utf8(self._tests.read_file(path)):
                self._start_files[path] = FileChange(path)
        files = [path for path in self._survey.other_files if self._start_file(path).mode]
        if not files:
            return
        with_bug = await self._run_outside_the_suite(files, self._start_files)
        if with_bug.result.exit_code in NO_FAILURE_EXIT_CODES:
            return
        with_fix = await self._run_outside_the_suite(files, self._start_files | self._fixed_files)
        revealing = set(passed_tests(with_fix)) - set(passed_tests(with_bug))
        self._remove_tests(revealing)
        after = await self._run_outside_the_suite(files, self._start_files)
        breaks_a_file = set(unloadable_files(after)) - set(unloadable_files(with_fix))
        if breaks_a_file or revealing.intersection(failed_tests(after)):
            raise CandidateRejected(_TEST_STAYS)

    async def _run_outside_the_suite(self, test_files: Sequence[str], files: dict[str, FileChange]) -> TestRun:
        command = self._tests.pytest_command(test_files)
        run = await self._tests.run(list(files.values()), command, 2 * OTHER_FILES_SECONDS)
        reject_unfinished(run)
        return run

    def _start_file(self, path: str) -> FileChange:
        return self._start_files.get(path) or self._tests.read_file(path)

    def _kept_docstring_lines(self, path: str) -> range:
        """Return the lines of this file that hold the docstring of a removed body."""
        if self._candidate.kind != REMOVED_BODY or path not in self._fixed_files:
            return range(0)
        source = parse_source(self._start_files[path].data)
        assert source
        docstring = source.functions[self._candidate.edits[0].function].body[0]
        return range(docstring.lineno, (docstring.end_lineno or 0) + 1)

    def _remove_doctests(self, path: str, first_lines: list[int]) -> None:
        file = self._start_file(path)
        self._start_files[path] = replace(file, data=without_doctests(path, file.data, first_lines))
        if fixed := self._fixed_files.get(path):
            lines_in_fix = _map_line_numbers(file.data, fixed.data, first_lines)
            self._fixed_files[path] = replace(fixed, data=without_doctests(path, fixed.data, lines_in_fix))
        if path.endswith(".py") and not parse_source(self._start_files[path].data):
            raise CandidateRejected(_TEST_STAYS)
        if is_test_file(path):
            self._hidden_files.setdefault(path, file)

    def _remove_tests(self, test_ids: Collection[str]) -> bool:
        """Take these tests out of their files, and return whether any was found."""
        suite = SuiteSource(self._tests, self._python_files, self._start_files.values())
        test_files = [*self._survey.file_seconds, *suite.test_files]
        functions_by_file: dict[str, list[FunctionNode]] = defaultdict(list)
        for path, names in names_by_file(test_ids, test_files).items():
            for name in names:
                defining_file, functions = suite.find_test(path, name)
                functions_by_file[defining_file] += functions
        for path, functions in functions_by_file.items():
            source = suite.read(path)
            if source and functions:
                file = self._start_file(path)
                self._hidden_files.setdefault(path, file)
                self._start_files[path] = replace(file, data=without_functions(source, functions))
        return any(functions_by_file.values())

    async def _find_revealing_tests(self) -> set[str]:
        """Return the tests in the agent's copy that fail with the bug, and pass without it."""
        run = await self._run_tests(self._start_files)
        failing = set(failed_tests(run))
        if self._candidate.new_tests:
            if not failing:
                return set()
            fixed_run = await self._run_tests(self._start_files | self._fixed_files)
            return failing & set(passed_tests(fixed_run))
        revealing = failing & set(self._survey.passing)
        working_files = {file_of_test(test) for test in self._survey.passing}
        breaks_a_file = not working_files.isdisjoint(unloadable_files(run))
        should_pass = self._survey.green and not self._keeps_broken_doctests
        fails_unexplained = not revealing and should_pass and run.result.exit_code not in NO_FAILURE_EXIT_CODES
        if breaks_a_file or fails_unexplained:
            raise CandidateRejected(_TEST_STAYS)
        return revealing

    async def _run_tests(self, files: dict[str, FileChange]) -> TestRun:
        test_files = [] if self._survey.seconds <= _QUICK_SUITE_SECONDS else self._covering_test_files()
        seconds = 10 + 3 * self._survey.seconds
        run = await self._tests.run(list(files.values()), self._tests.command_for(test_files), seconds)
        reject_unfinished(run)
        return run

    def _covering_test_files(self) -> list[str]:
        """List the candidate's test files, and all others that run what the fix changes."""
        test_files = set(self._candidate.test_files)
        for location in self._candidate.functions:
            path, _, name = location.partition("::")
            source = self._tests.read_source(path)
            function = source.functions.get(name) if source else None
            for test_file, lines in self._survey.lines.get(path, {}).items():
                if not function or any(function.lineno <= line <= (function.end_lineno or 0) for line in lines):
                    test_files.add(test_file)
        return [path for path in test_files if self._start_file(path).mode]


def doctest_files(tests: ProjectTests) -> list[str]:
    """List the project's files that hold doctests."""
    paths = [path for path in tests.list_files("*") if _MAY_HOLD_DOCTESTS.fullmatch(path)]
    return [path for path in paths if _has_doctests(tests.read_file(path))]


def without_functions(source: PythonSource, functions: Sequence[FunctionNode]) -> bytes:
    """Return a file without these functions. A block that they leave empty gets a `pass`."""
    removed = set(functions)
    removals: list[tuple[int, int, int | None]] = []
    for node in ast.walk(source.tree):
        for field in ("body", "orelse"):
            block = getattr(node, field, None)
            if not isinstance(block, list):
                continue
            for function in removed.intersection(block):
                start, end = source.line_span(function)
                needs_pass = function is block[0] and removed.issuperset(block) and node is not source.tree
                removals.append((start, end, function.col_offset if needs_pass else None))

    data = source.data
    for start, end, pass_indent in sorted(removals, reverse=True):
        if pass_indent is None:
            # The blank lines before the function go too.
            previous_code_end = len(data[:start].rstrip())
            start = min(start, data.find(b"\n", previous_code_end) + 1)
            replacement = b""
        else:
            newline = b"\r\n" if data[:end].endswith(b"\r\n") else b"\n"
            replacement = data[start : start + pass_indent] + b"pass" + newline
        data = data[:start] + replacement + data[end:]
    return data


def _has_doctests(file: FileChange) -> bool:
    """Whether the file holds doctests that a patch could remove. No patch can change a file that is not UTF-8."""
    if not is_regular_file(file) or not _MAY_HOLD_DOCTESTS.fullmatch(file.path):
        return False
    return b">>>" in file.data and is_utf8(file)


def _map_line_numbers(before: bytes, after: bytes, numbers: Collection[int]) -> list[int]:
    """Return where these lines of `before` are in `after`, as far as they are still there."""
    blocks = difflib.SequenceMatcher(None, before.split(b"\n"), after.split(b"\n")).get_matching_blocks()
    return [number - old + new for old, new, size in blocks for number in numbers if old < number <= old + size]
