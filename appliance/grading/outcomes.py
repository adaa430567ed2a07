"""What became of each test, under every name that a task may have for it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from appliance.records import Dialect

PASSED, NOT_RUN = "passed", "not run"
Report = tuple[str, Sequence[str]]
"""An outcome, and the names of one test. The first is its own, and the others may be shared."""
_ESCAPE = re.compile(r"\\(?:[\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


class Outcomes:
    def __init__(self, reports: Iterable[Report], dialect: Dialect) -> None:
        self.tests: dict[str, str] = {}
        """A test that is reported twice passes only if it passed both times."""
        self._ever_passed: set[str] = set()
        self._named: dict[str, set[str]] = {}
        self._named_unescaped: dict[str, set[str]] = {}
        """pytest escapes what is not ASCII in an id, and the backslash. SWE-Gym's lists do not."""
        self._dialect = dialect
        for outcome, names in reports:
            if self.tests.get(names[0], PASSED) == PASSED:
                self.tests[names[0]] = outcome
            if outcome == PASSED:
                self._ever_passed.add(names[0])
            for spelling in {spelling for name in names for spelling in _spellings(name, dialect)}:
                self._named.setdefault(spelling, set()).add(names[0])
                if "\\" in spelling:
                    self._named_unescaped.setdefault(_unescaped(spelling), set()).add(names[0])

    def of(self, test_id: str) -> dict[str, str]:
        """The outcome of each test that this id stands for."""
        tests = self._named.get(test_id) or self._named_unescaped.get(test_id)
        if not tests and self._dialect == Dialect.DJANGO:
            # After a failed subtest, Django prints the next test on the same line.
            tests = self._named.get(test_id.rpartition(" ... ")[2])
        return {test: self.tests[test] for test in tests or ()}

    def ever_passed(self, test_id: str) -> bool:
        return not self._ever_passed.isdisjoint(self.of(test_id))


def _unescaped(name: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), name)


def _spellings(name: str, dialect: Dialect) -> Iterator[str]:
    yield name
    if dialect == Dialect.R2E:
        yield ".".join(name.split("::")[1:]).partition(" - ")[0]
    elif dialect == Dialect.PYTEST:
        buttons = name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
        for variant in {name, buttons, name.replace("::()::", "::")}:
            words = variant.split() or [""]
            yield from (variant, " ".join(words), words[0], _without_folders(words[0]))
    elif dialect == Dialect.EXACT and "[" in (start := name.partition(" ")[0]) and not start.endswith("]"):
        # An id that ends inside its brackets was cut at a space by the tool that made the task.
        yield start


def _without_folders(name: str) -> str:
    """The ids of requests, pylint and pydicom keep only the last part of a path."""
    test, _, rest = name.partition("[")
    parameter, closed, _ = rest.rpartition("]")
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{test}[{parameter}]" if closed else name
