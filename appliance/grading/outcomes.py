"""The outcome of each test in a run, found by any id that a task may have for it."""

import re
from collections.abc import Callable, Iterable, Sequence

PASSED = "passed"
NOT_RUN = "not run"
Report = tuple[str, Sequence[str]]
"""An outcome, and the names of one test. The first name is its own, and other tests may share the rest."""
_ESCAPE = re.compile(r"\\(?:[\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


class Outcomes:
    """The outcomes that one source, the result hook or the log, reported. `TestRunner.outcomes` makes it."""

    def __init__(
        self,
        reports: Iterable[Report],
        spellings: Callable[[str], Iterable[str]],
        fallback_id: Callable[[str], str | None],
    ) -> None:
        self.tests: dict[str, str] = {}
        """The outcome of each test, by its own name. One that is reported twice has to pass both times."""
        self._ever_passed: set[str] = set()
        self._by_id: dict[str, set[str]] = {}
        self._by_unescaped_id: dict[str, set[str]] = {}
        """A runner may escape the backslash and what is not ASCII in an id. SWE-Gym's lists do not."""
        self._fallback_id = fallback_id
        for outcome, names in reports:
            test = names[0]
            if self.tests.get(test, PASSED) == PASSED:
                self.tests[test] = outcome
            if outcome == PASSED:
                self._ever_passed.add(test)
            for test_id in set(names).union(*map(spellings, names)):
                self._by_id.setdefault(test_id, set()).add(test)
                if "\\" in test_id:
                    self._by_unescaped_id.setdefault(_unescape(test_id), set()).add(test)

    def of(self, test_id: str) -> dict[str, str]:
        """Return the outcome of each test that this id stands for."""
        tests = self._by_id.get(test_id) or self._by_unescaped_id.get(test_id)
        if not tests and (other_id := self._fallback_id(test_id)) is not None:
            tests = self._by_id.get(other_id)
        return {test: self.tests[test] for test in tests or ()}

    def ever_passed(self, test_id: str) -> bool:
        return not self._ever_passed.isdisjoint(self.of(test_id))


def without_parameters(test_id: str) -> str:
    """Return `test_a` for `test_a[1-2]`."""
    return test_id.partition("[")[0]


def _unescape(name: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), name)
