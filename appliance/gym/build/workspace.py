"""The agent's copy of a project: with the bug, and without any test or doctest that points at it."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from appliance.grading.outcomes import PASSED
from appliance.grading.run_tests import TestRun
from appliance.gym.build.candidates import Candidate, Unfit
from appliance.gym.build.hide_tests import by_file, without, without_doctests
from appliance.gym.build.project_tests import ProjectTests, is_test_file, tests_with
from appliance.gym.build.suite import Suite
from appliance.gym.build.survey import Coverage
from appliance.records import FileChange
from appliance.sandbox.workspace.patches import difference
from appliance.tasks.starter.source import Function, Source, parse_source

_MAY_HOLD_DOCTESTS = re.compile(r"(?!.*\.egg-info/)(.*\.(py|rst|md|txt|doctest)|README|PKG-INFO)")
_ROUNDS = 3
_QUICK_SUITE = 5
"""Seconds. A slower suite is checked only in the test files that run the faulty function."""
_TEST_STAYS = "a test that it fails cannot be taken out"

_parsed = lru_cache(256)(parse_source)
"""Each candidate reads the same test files. Nothing here changes a tree."""


def suite_of(bench: ProjectTests, paths: Iterable[str], changes: Iterable[FileChange]) -> Suite:
    """The tests among the project's `paths`, after `changes`."""
    changed = {each.path: each for each in changes}

    def read(path: str) -> Source | None:
        file = changed.get(path) or bench.file(path)
        return _parsed(file.data) if file.mode & 0o777 else None

    tests = {path for path in (*paths, *changed) if path.endswith(".py") and is_test_file(path)}
    return Suite(sorted(tests), read)


def doctest_files(bench: ProjectTests) -> list[str]:
    return [path for path in bench.files("*") if _MAY_HOLD_DOCTESTS.fullmatch(path) and _has_doctests(bench.file(path))]


class Workspace:
    def __init__(
        self, bench: ProjectTests, survey: Coverage, candidate: Candidate, python_files: Sequence[str]
    ) -> None:
        self._bench = bench
        self._survey = survey
        self._candidate = candidate
        self._python_files = python_files
        self._start = {each.path: each for each in candidate.setup}
        self._fix = {each.path: each for each in candidate.fix}
        self._hidden = {each.path: each for each in candidate.new_tests}
        """The test files as the grader gets them."""

    @property
    def fix(self) -> list[FileChange]:
        return list(self._fix.values())

    def patches(self) -> dict[str, str]:
        start = self._start
        return {
            "setup_patch": difference(map(self._bench.file, start), start.values()),
            "patch": difference((start[path] for path in self._fix), self._fix.values()),
            "test_patch": difference((start[path] for path in self._hidden), self._hidden.values()),
        }

    async def hide_doctests(self, known: Sequence[str]) -> None:
        """`known` are the files that hold any today. They also go from the fix, so that it only mends the bug."""
        files = [path for path in sorted({*known, *self._start}) if _has_doctests(self._file(path))]
        # Taking one example out can change what the next ones do.
        for _ in range(_ROUNDS):
            if not files:
                return
            versions = {"bug": [self._start[path] for path in self._fix], "fix": self.fix}
            found = await self._bench.ask_guest(list(self._start.values()), versions, "doctests", files=files)
            if found is None:
                raise Unfit("its tests hang or crash")
            files = [path for path in files if path in found]
            for path in files:
                self._remove_doctests(path, found[path])
        if files:
            raise Unfit(_TEST_STAYS)

    async def hide_tests(self, failing: Collection[str]) -> None:
        """Take out the tests that are known to fail, and then those that a run of the rest shows."""
        if not self._candidate.new_tests:
            self._remove_tests(failing)
        for _ in range(_ROUNDS):
            pointing = await self._pointing_tests()
            if not pointing:
                return
            if not self._remove_tests(pointing):
                break
        raise Unfit(_TEST_STAYS)

    def _file(self, path: str) -> FileChange:
        return self._start.get(path) or self._bench.file(path)

    def _remove_doctests(self, path: str, lines: list[int]) -> None:
        file = self._file(path)
        is_python = path.endswith(".py")
        self._start[path] = replace(file, data=without_doctests(file.data, lines, is_python))
        if fixed := self._fix.get(path):
            moved = _same_lines(file.data, fixed.data, lines)
            self._fix[path] = replace(fixed, data=without_doctests(fixed.data, moved, is_python))
        if is_python and not parse_source(self._start[path].data):
            raise Unfit(_TEST_STAYS)
        if is_test_file(path):
            self._hidden.setdefault(path, file)

    def _remove_tests(self, tests: Collection[str]) -> bool:
        """Whether any was found."""
        suite = suite_of(self._bench, self._python_files, self._start.values())
        functions: dict[str, list[Function]] = defaultdict(list)
        for path, names in by_file(tests, [*self._survey.file_seconds, *suite.files]).items():
            for name in names:
                defined_in, found = suite.definitions(path, name)
                functions[defined_in] += found
        for path, found in functions.items():
            source = suite.read(path)
            if source and found:
                file = self._file(path)
                self._hidden.setdefault(path, file)
                self._start[path] = replace(file, data=without(source, found))
        return any(functions.values())

    async def _pointing_tests(self) -> set[str]:
        """The tests in the agent's copy that fail with the bug, and pass without it."""
        run = await self._run(self._start)
        failing = set(tests_with(run, "failed", "error"))
        if self._candidate.new_tests:
            return failing and failing & set(tests_with(await self._run(self._start | self._fix), PASSED))
        pointing = failing & set(self._survey.passing)
        loaded = {test.partition("::")[0] for test in self._survey.passing}
        unloadable = loaded.intersection(re.findall(r"(?m)^_* ?ERROR collecting (\S+)", run.result.output))
        # pytest exits with 5 where no test is left.
        if unloadable or (not pointing and self._survey.green and run.result.exit_code not in (0, 5)):
            raise Unfit(_TEST_STAYS)
        return pointing

    async def _run(self, files: dict[str, FileChange]) -> TestRun:
        reaching = [] if self._survey.seconds <= _QUICK_SUITE else self._reaching_test_files()
        run = await self._bench.run(list(files.values()), self._bench.command(reaching), 10 + 3 * self._survey.seconds)
        if run.result.limit or run.cut_short:
            raise Unfit("its tests hang or crash")
        return run

    def _reaching_test_files(self) -> list[str]:
        found = set(self._candidate.test_files)
        for changed in self._candidate.functions:
            path, _, name = changed.partition("::")
            source = self._bench.source(path)
            function = source.functions.get(name) if source else None
            for test, lines in self._survey.lines.get(path, {}).items():
                if not function or any(function.lineno <= line <= (function.end_lineno or 0) for line in lines):
                    found.add(test)
        return [path for path in found if self._file(path).mode]


def _has_doctests(file: FileChange) -> bool:
    """A file that is not UTF-8 fits no patch."""
    plain = file.mode & 0o777 and _MAY_HOLD_DOCTESTS.fullmatch(file.path)
    return bool(plain) and b">>>" in file.data and file.data.decode(errors="replace").encode() == file.data


def _same_lines(before: bytes, after: bytes, numbers: Collection[int]) -> list[int]:
    """Where these lines of `before` are in `after`, as far as they are still there."""
    blocks = difflib.SequenceMatcher(None, before.split(b"\n"), after.split(b"\n")).get_matching_blocks()
    return [number - old + new for old, new, size in blocks for number in numbers if old < number <= old + size]
