"""Reading what became of each test from a log, for runners that the witness does not see."""

import re
from collections.abc import Iterable, Iterator

PASSED = "passed"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_STATUS = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_SUMMARY = re.compile(rf"({_STATUS}) (\S.*)")
_VERBOSE = re.compile(rf"(\S+::.+?) ({_STATUS})(?: \(.*\))?(?: +\[ *\d+%\])?")
_MAX_LINE = 4096


def merged(reports: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A test that is reported twice passes only if it passed both times."""
    found: dict[str, str] = {}
    for test, outcome in reports:
        if found.get(test, PASSED) == PASSED:
            found[test] = outcome
    return found


def outcomes(output: str) -> dict[str, str]:
    """Each test's outcome, in lower case."""
    return merged(each for line in _COLOUR.sub("", output).split("\n") for each in _reports(line[:_MAX_LINE].rstrip()))


def _reports(line: str) -> Iterator[tuple[str, str]]:
    if match := _SUMMARY.fullmatch(line):
        outcome, test = match[1].lower(), match[2]
        yield test, outcome
        if outcome != PASSED:
            # A message may follow " - ", and an id may hold " - " too.
            yield from ((test[: dash.start()], outcome) for dash in re.finditer(" - ", test))
    elif "::" in line and re.search(_STATUS, line) and (match := _VERBOSE.fullmatch(line)):
        yield match[1], match[2].lower()
