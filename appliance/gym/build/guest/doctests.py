"""Finds the doctests that point at a bug, in docstrings and in text files, whether or not the suite runs them."""

import ast
import doctest
import importlib
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .forking import Checkout

_FILE_SECONDS, _EXAMPLE_SECONDS = 60, 3
_PROMPT = re.compile(r"""\s*([rRuU]?("{3}|'{3}))?\s*>>>( |$)""")


def pointing_doctests(checkout: Checkout, files: list[str]) -> dict[str, list[int]]:
    """For each file, the first lines of the examples that fail with the bug, and that the fix changes."""
    faulty = [path for path in checkout.versions["bug"] if path.endswith(".py")]
    with_bug = {}
    for path in files:
        # The examples are read once, since the fix may move or change them.
        texts = checkout.run("bug", partial(_texts, path), _FILE_SECONDS) or []
        work = partial(_outcomes, path, texts, faulty)
        with_bug[path] = (work, checkout.run("bug", work, _FILE_SECONDS) or {})
    found = {}
    for path, (work, outcomes) in with_bug.items():
        failing = {line: outcome for line, outcome in outcomes.items() if outcome is not None}
        fixed = (checkout.run("fix", work, _FILE_SECONDS) or {}) if failing else {}
        changed = [line for line in failing if line in fixed and fixed[line] != failing[line]]
        if any(fixed[line] is not None for line in changed):
            # An example that fails either way counts only if it is not random.
            again = checkout.run("fix", work, _FILE_SECONDS) or {}
            changed = [line for line in changed if again.get(line) == fixed[line]]
        if changed:
            found[path] = sorted(map(int, changed))
    return found


def _texts(path: str) -> list[tuple[str, list[int]]]:
    """Each docstring, or the whole of a text file, with the numbers of the lines that have a prompt."""
    content = Path(path).read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    lines = content.split("\n")
    if path.endswith(".py"):
        spans = [(str(each.value), each.lineno, each.end_lineno or 0) for each in _docstrings(ast.parse(content))]
    else:
        spans = [(content, 1, len(lines))]
    return [
        (text, [number for number in range(first, last + 1) if _PROMPT.match(lines[number - 1])])
        for text, first, last in spans
        if ">>>" in text
    ]


def _docstrings(tree: ast.Module) -> Iterator[ast.Constant]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            yield node.value


def _outcomes(path: str, texts: list[tuple[str, list[int]]], faulty: list[str]) -> dict[int, str | None]:
    """By line: what a failing example gave, or None if it passed."""
    scope: dict[str, object] = {"__name__": "__main__"}
    # A manual often leaves its imports out.
    for module in [path] if path.endswith(".py") else faulty:
        with suppress(Exception, SystemExit):
            scope |= _names_in(Path(module))
    runner = _Runner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    signal.signal(signal.SIGALRM, _time_out)
    for text, prompts in texts:
        runner.run(doctest.DocTest(list(_examples(text, prompts)), scope, path, path, 0, None))
    signal.alarm(0)
    return runner.outcomes


def _examples(text: str, prompts: list[int]) -> Iterator[doctest.Example]:
    """Each is parsed alone, so that a malformed one does not hide the others. A Markdown fence ends its output."""
    text = re.sub(r"(?m)^[ \t]*(```|~~~).*$", "", text)
    pieces = re.split(r"(?m)^(?=[ \t]*>>>(?: |$))", text)[1:]
    for piece, line in zip(pieces, prompts, strict=False):
        with suppress(ValueError):
            for example in doctest.DocTestParser().get_examples(piece):
                example.lineno = line
                yield example


def _names_in(file: Path) -> dict[str, object]:
    parts = [] if file.stem == "__init__" else [file.stem]
    folder = file.absolute().parent
    while (folder / "__init__.py").exists():
        parts.insert(0, folder.name)
        folder = folder.parent
    sys.path.append(str(folder))
    module = importlib.import_module(".".join(parts))
    return {parts[0]: sys.modules[parts[0]]} | vars(module)


def _time_out(*_: object) -> None:
    raise TimeoutError


class _Runner(doctest.DocTestRunner):
    def __init__(self, verbose: bool, optionflags: int) -> None:
        super().__init__(verbose=verbose, optionflags=optionflags)
        self.outcomes: dict[int, str | None] = {}

    def report_start(self, out: Any, test: Any, example: doctest.Example) -> None:
        signal.alarm(_EXAMPLE_SECONDS)

    def report_success(self, out: Any, test: Any, example: doctest.Example, got: str) -> None:
        self.outcomes[example.lineno] = None

    def report_failure(self, out: Any, test: Any, example: doctest.Example, got: str) -> None:
        self.outcomes[example.lineno] = re.sub(r"0x[0-9a-f]+|line \d+", "", got[:10_000])

    def report_unexpected_exception(self, out: Any, test: Any, example: doctest.Example, exc_info: Any) -> None:
        self.outcomes[example.lineno] = exc_info[0].__name__
