"""SymPy's own runner, `bin/test`."""

import re
from collections.abc import Iterable, Iterator

from appliance.grading.outcomes import PASSED, Report
from appliance.grading.runners.base import ScreeningRules, TestRunner
from appliance.records import Dialect

_OUTCOMES = {"ok": PASSED, "F": "failed", "E": "error", "f": "xfail", "X": "xpass"}
_RESULT_LINE = re.compile(r"(test_\w+) (?:.* )??(ok|[FEfXswTK])(?: +\[(?:OK|FAIL)\])?")
_FAILURE_TITLE = re.compile(r"_* ?\S+\.py:(test_\w+) ?_*")


class SympyRunner(TestRunner):
    """SymPy's `bin/test`, whose tasks name a test by its function alone."""

    dialect = Dialect.SYMPY
    lists_expected_failures = True
    screening = ScreeningRules(paths=("bin/test", "sympy/utilities/runtests.py", "sympy/utilities/pytest.py"))

    def parse_lines(self, lines: Iterable[str]) -> Iterator[Report]:
        for line in lines:
            if match := _RESULT_LINE.fullmatch(line):
                yield _OUTCOMES.get(match[2], "skipped"), [match[1]]
            elif match := _FAILURE_TITLE.fullmatch(line):
                yield "failed", [match[1]]

    def log_line(self, test_id: str, passed: bool) -> str:
        return f"{test_id} ok" if passed else f"{test_id} F"
