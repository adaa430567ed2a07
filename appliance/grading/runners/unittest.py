"""unittest's verbose runner, which Django's `runtests.py` uses too."""

import re
from collections.abc import Iterable, Iterator

from appliance.grading.outcomes import PASSED, Report
from appliance.grading.runners.base import ScreeningRules, TestRunner
from appliance.records import Dialect

_OUTCOMES = {"ok": PASSED, "OK": PASSED, "FAIL": "failed", "ERROR": "error", "expected failure": "xfail"}
_TEST_NAME = re.compile(r"\w+ \([\w.]+\)")
_FAILURE_TITLE = re.compile(rf"(FAIL|ERROR): ({_TEST_NAME.pattern})")


class UnittestRunner(TestRunner):
    """unittest and Django, whose tasks name a test `method (module.Class)` or by the first line of its docstring."""

    dialect = Dialect.DJANGO
    lists_expected_failures = True
    screening = ScreeningRules(stems=("runtests",), test_file_patterns=(r"tests?\.py",), pass_markers=("... ok",))

    def parse_lines(self, lines: Iterable[str]) -> Iterator[Report]:
        running: list[str] = []
        previous_line = ""
        for line in lines:
            head, dots, status = f"{line} ".rpartition(" ... ")
            if dots and (name := head.rpartition(" ... ")[2]):
                # A test with a docstring takes two lines.
                running = [previous_line, name] if _TEST_NAME.fullmatch(previous_line) else [name]
            previous_line = line
            status = status.strip()
            outcome = "skipped" if status.startswith("skipped") else _OUTCOMES.get(status)
            if running and outcome:
                yield outcome, running
                running = []
            elif match := _FAILURE_TITLE.match(line):
                yield _OUTCOMES[match[1]], [match[2]]
                running = []

    def log_line(self, test_id: str, passed: bool) -> str:
        return f"{test_id} ... ok" if passed else f"{test_id} ... FAIL"

    def fallback_id(self, test_id: str) -> str:
        """Return the last test in an id. After a failed subtest, Django prints the next test on the same line."""
        return test_id.rpartition(" ... ")[2]
