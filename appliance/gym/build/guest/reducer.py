"""Shortens a script for as long as it fails in the same way with the bug, and passes with the fix."""

import ast
import itertools
import time
from collections.abc import Callable, Iterator

from . import edits
from .forking import Checkout
from .scripts import Result, run_script

_MOST_TRIES, _SECONDS = 200, 60
_Edits = Callable[[ast.Module, Result], Iterator[edits.Edit]]
_PASSES: list[_Edits] = [
    edits.check_removals,
    edits.removals,
    edits.unwrappings,
    edits.inlinings,
    edits.foldings,
    edits.inlinings,
]


def example_of(checkout: Checkout, draft: str) -> dict[str, object] | None:
    """The shortest script that was found, and how it fails. None if the draft does not tell the bug from the fix."""
    failure = run_script(checkout, "bug", draft)
    if not failure or not failure.error:
        return None
    reducer = _Reducer(checkout, draft, failure)
    tree = ast.parse(draft)
    edits.cut_after(tree, failure.line)
    if not (reducer.adopt(edits.tidied(tree)) or reducer.adopt(draft)):
        return None
    reducer.apply(edits.unrollings, only_shorter=False)
    before = ""
    while before != reducer.script:
        before = reducer.script
        for kind in _PASSES:
            reducer.apply(kind)
    return {
        "script": reducer.script,
        "error": failure.error,
        "compared": failure.compared,
        "calls": _calls(checkout, draft, reducer.script),
    }


def _calls(checkout: Checkout, draft: str, script: str) -> list[str] | None:
    """The calls of the faulty functions that the example makes, and that its test makes until it fails.

    None if they are not recorded, or differ from run to run.
    """
    if "recording fix" not in checkout.versions:
        return None
    first, second = (run_script(checkout, "recording fix", script) for _ in range(2))
    in_test = run_script(checkout, "recording bug", draft)
    if not (first and second and in_test) or first.error or not first.calls or first.calls != second.calls:
        return None
    return sorted({*first.calls, *in_test.calls})


class _Reducer:
    def __init__(self, checkout: Checkout, script: str, failure: Result) -> None:
        self._checkout = checkout
        self.script = script
        self._failure = failure
        self._tried: set[str] = set()
        self._deadline = time.monotonic() + _SECONDS

    def apply(self, kind: _Edits, only_shorter: bool = True) -> None:
        """Try each edit of this kind, and keep those that work."""
        refused = 0
        while len(self._tried) < _MOST_TRIES and time.monotonic() < self._deadline:
            tree = ast.parse(self.script)
            edit = next(itertools.islice(kind(tree, self._failure), refused, None), None)
            if not edit:
                return
            edit.apply(tree)
            script = edits.tidied(tree)
            if (only_shorter and len(script) >= len(self.script)) or not self.adopt(script):
                refused += 1

    def adopt(self, script: str) -> bool:
        if script in self._tried:
            return False
        self._tried.add(script)
        failure = run_script(self._checkout, "bug", script)
        if not failure or (failure.error, failure.compared) != (self._failure.error, self._failure.compared):
            return False
        fixed = run_script(self._checkout, "fix", script)
        if not fixed or fixed.error:
            return False
        self.script = script
        self._failure = failure
        return True
