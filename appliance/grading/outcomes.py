"""Reading what became of each test from the output of pytest or unittest."""

import re
from collections.abc import Iterator

PASSED = "passed"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_STATUS = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_SUMMARY = re.compile(rf"({_STATUS}) (\S.*)")
_VERBOSE = re.compile(rf"(\S+::.+?) ({_STATUS})(?: \(.*\))?(?: +\[ *\d+%\])?")
_UNITTEST = re.compile(r"(\w+) \(([\w.]+)\) \.\.\. (ok|FAIL|ERROR|skipped|expected failure|unexpected success)\b.*")
_MAX_LINE = 4096


def outcomes(output: str) -> dict[str, str]:
    """Each test's outcome, in lower case. A test that is reported twice passes only if it passed both times."""
    found: dict[str, str] = {}
    for line in _COLOUR.sub("", output).split("\n"):
        for test, outcome in _reports(line[:_MAX_LINE].rstrip()):
            if found.get(test, PASSED) == PASSED:
                found[test] = outcome
    return found


def _reports(line: str) -> Iterator[tuple[str, str]]:
    if match := _SUMMARY.fullmatch(line):
        outcome, test = match[1].lower(), match[2]
        yield test, outcome
        if outcome != PASSED:
            # A message may follow " - ", and an id may hold " - " too.
            yield from ((test[: dash.start()], outcome) for dash in re.finditer(" - ", test))
    elif match := _UNITTEST.fullmatch(line):
        name, owner = match[1], match[2].removesuffix(f".{match[1]}")
        outcome = {"ok": PASSED, "FAIL": "failed"}.get(match[3], match[3].lower())
        for test in (f"{name} ({owner})", f"{name} ({owner}.{name})", f"{owner}.{name}"):
            yield test, outcome
    elif "::" in line and re.search(_STATUS, line) and (match := _VERBOSE.fullmatch(line)):
        yield match[1], match[2].lower()
