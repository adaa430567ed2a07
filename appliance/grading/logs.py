"""Reading outcomes from a log, for runners that the witness does not see."""

import re
from collections.abc import Iterable, Iterator

from appliance.grading.outcomes import PASSED, Outcomes, Report
from appliance.records import Dialect

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MAX_LINE = 4096

_STATUS = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_SUMMARY = re.compile(rf"({_STATUS}) (\S.*)")
_VERBOSE = re.compile(rf"(\S+::.+?)(?: <- \S+)? ({_STATUS})(?: \(.*\))?(?: +\[ *\d+%\])?")

_UNITTEST = {"ok": PASSED, "OK": PASSED, "FAIL": "failed", "ERROR": "error", "expected failure": "xfail"}
_UNITTEST_TEST = re.compile(r"\w+ \([\w.]+\)")
_UNITTEST_FAILURE = re.compile(rf"(FAIL|ERROR): ({_UNITTEST_TEST.pattern})")

_SYMPY = {"ok": PASSED, "F": "failed", "E": "error", "f": "xfail", "X": "xpass"}
_SYMPY_TEST = re.compile(r"(test_\w+) (?:.* )??(ok|[FEfXswTK])(?: +\[(?:OK|FAIL)\])?")
_SYMPY_FAILURE = re.compile(r"_* ?\S+\.py:(test_\w+) ?_*")


def log_outcomes(output: str, dialect: Dialect) -> Outcomes:
    lines = (line[:_MAX_LINE].strip() for line in _COLOUR.sub("", output).split("\n"))
    return Outcomes({Dialect.DJANGO: _unittest, Dialect.SYMPY: _sympy}.get(dialect, _pytest)(lines), dialect)


def _pytest(lines: Iterable[str]) -> Iterator[Report]:
    for line in lines:
        if match := _SUMMARY.fullmatch(line):
            outcome, test = match[1].lower(), match[2]
            # A message may follow " - ", and an id may hold " - " too.
            dashes = re.finditer(" - ", test) if outcome != PASSED else ()
            yield from ((outcome, [name]) for name in [test, *(test[: dash.start()] for dash in dashes)])
        elif "::" in line and re.search(_STATUS, line) and (match := _VERBOSE.fullmatch(line)):
            yield match[2].lower(), [match[1]]


def _unittest(lines: Iterable[str]) -> Iterator[Report]:
    waiting: list[str] = []
    previous = ""
    for line in lines:
        head, dots, status = f"{line} ".rpartition(" ... ")
        if dots and (name := head.rpartition(" ... ")[2]):
            # A test with a docstring takes two lines.
            waiting = [previous, name] if _UNITTEST_TEST.fullmatch(previous) else [name]
        status, previous = status.strip(), line
        if waiting and (outcome := "skipped" if status.startswith("skipped") else _UNITTEST.get(status)):
            yield outcome, waiting
            waiting = []
        elif match := _UNITTEST_FAILURE.match(line):
            yield _UNITTEST[match[1]], [match[2]]
            waiting = []


def _sympy(lines: Iterable[str]) -> Iterator[Report]:
    for line in lines:
        if match := _SYMPY_TEST.fullmatch(line):
            yield _SYMPY.get(match[2], "skipped"), [match[1]]
        elif match := _SYMPY_FAILURE.fullmatch(line):
            yield "failed", [match[1]]
