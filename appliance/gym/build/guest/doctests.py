"""Finds the doctests that a bug breaks, in docstrings and in text files, whether or not the suite runs them."""

from __future__ import annotations

import ast
import doctest
import importlib
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import methodcaller
from pathlib import Path
from typing import Any

from . import inputs
from .checkout import Checkout

_FILE_SECONDS = 60
_EXAMPLE_SECONDS = 3
_BEFORE_PROMPT = re.compile(r"(?m)^(?=[ \t]*>>>(?: |$))")

_DoctestText = tuple[str, list[int]]
"""A docstring or a whole text file, and the numbers of the file's lines on which it has a prompt."""


def find_broken_doctests(checkout: Checkout, files: list[str]) -> dict[str, list[int]]:
    """Return, for each file, the first lines of the examples that fail with the bug, and that the fix changes."""
    faulty_files = [path for path in checkout.versions["bug"] if path.endswith(".py")]
    runners = {}
    with_bug = {}
    for path in files:
        # The examples are read once, since the fix may move or change them.
        texts = checkout.run("bug", partial(_read_texts, path), _FILE_SECONDS) or []
        runners[path] = partial(_run_examples, path, texts, faulty_files)
        with_bug[path] = checkout.run("bug", runners[path], _FILE_SECONDS) or {}

    broken = {}
    for path, outcomes in with_bug.items():
        failing = {line: outcome for line, outcome in outcomes.items() if outcome is not None}
        if not failing:
            continue
        with_fix = checkout.run("fix", runners[path], _FILE_SECONDS) or {}
        changed = [line for line in failing if line in with_fix and with_fix[line] != failing[line]]
        if any(with_fix[line] is not None for line in changed):
            # An example that fails either way counts only if it is not random.
            again = checkout.run("fix", runners[path], _FILE_SECONDS) or {}
            changed = [line for line in changed if again.get(line) == with_fix[line]]
        if changed:
            broken[path] = sorted(map(int, changed))
    return broken


def record_doctest_calls(checkout: Checkout, path: str, first_line: int, last_line: int) -> list[str]:
    """Return the calls of the faulty functions that the examples on these lines of a file make."""
    texts = checkout.run("fix", partial(_read_texts, path), _FILE_SECONDS) or []
    chosen = [(text, lines) for text, lines in texts if any(first_line <= line <= last_line for line in lines)]

    def record() -> list[str]:
        _run_examples(path, chosen, [path])
        return sorted(inputs.RECORDED_CALLS)

    return checkout.run("recording fix", record, _FILE_SECONDS) or []


def _read_texts(path: str) -> list[_DoctestText]:
    content = Path(path).read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    lines = content.split("\n")
    if path.endswith(".py"):
        spans = [(str(node.value), node.lineno, node.end_lineno or 0) for node in _docstrings(ast.parse(content))]
    else:
        spans = [(content, 1, len(lines))]
    return [(text, _prompt_lines(text, lines, first, last)) for text, first, last in spans if ">>>" in text]


def _docstrings(tree: ast.Module) -> list[ast.Constant]:
    """List the strings that stand alone. In a module with a `__test__`, any string may end up in that table."""
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, ast.Name) and node.id == "__test__" for node in nodes):
        nodes = [node.value for node in nodes if isinstance(node, ast.Expr)]
    return [node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _prompt_lines(text: str, lines: list[str], first_line: int, last_line: int) -> list[int]:
    """Return the number of the file's line for each prompt of a text that spans these lines."""
    numbers = [number for number in range(first_line + 1, last_line + 1) if _BEFORE_PROMPT.match(lines[number - 1])]
    if _BEFORE_PROMPT.match(text) and ">>>" in lines[first_line - 1]:
        numbers.insert(0, first_line)
    prompts = len(_BEFORE_PROMPT.findall(text))
    # Examples without lines of their own cannot be taken out, so a bug that breaks one is then rejected.
    return numbers if len(numbers) == prompts else [first_line] * prompts


def _run_examples(path: str, texts: list[_DoctestText], faulty_files: list[str]) -> dict[int, str | None]:
    """Run a file's examples. Returns, by line, what a failing example gave, or None for one that passed."""
    scope: dict[str, object] = {"__name__": "__main__"}
    # A manual often leaves its imports out, so it gets the names of the faulty modules.
    modules = [path] if path.endswith(".py") else faulty_files
    for module in modules:
        with suppress(Exception, SystemExit):
            scope |= _import_names(Path(module))
    runner = _RecordingRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    signal.signal(signal.SIGALRM, _raise_timeout)
    for text, prompt_lines in texts:
        examples = list(_parse_examples(text, prompt_lines))
        runner.run(doctest.DocTest(examples, globs=scope, name=path, filename=path, lineno=0, docstring=None))
    signal.alarm(0)
    return runner.outcomes


def _parse_examples(text: str, prompt_lines: list[int]) -> Iterator[doctest.Example]:
    """Parse each example alone, so that a malformed one does not hide the others.

    Its output also ends at a Markdown fence, and at a line that is indented less than its prompt.
    """
    text = re.sub(r"(?m)^[ \t]*(```|~~~).*$", "", text)
    pieces = _BEFORE_PROMPT.split(text)[1:]
    for piece, line in zip(pieces, prompt_lines):
        indent = piece.partition(">>>")[0]
        block = "\n".join(takewhile(methodcaller("startswith", indent), piece.split("\n")))
        with suppress(ValueError):
            for example in doctest.DocTestParser().get_examples(block):
                example.lineno = line
                yield example


def _import_names(file: Path) -> dict[str, object]:
    """Import a file as a module of its package, and return its names and that of the top package."""
    parts = [] if file.stem == "__init__" else [file.stem]
    folder = file.absolute().parent
    while (folder / "__init__.py").exists():
        parts.insert(0, folder.name)
        folder = folder.parent
    sys.path.append(str(folder))
    module = importlib.import_module(".".join(parts))
    return {parts[0]: sys.modules[parts[0]]} | vars(module)


def _raise_timeout(*_: object) -> None:
    raise TimeoutError


class _RecordingRunner(doctest.DocTestRunner):
    """A doctest runner that records each example's outcome, in the place of printing a report."""

    def __init__(self, verbose: bool, optionflags: int) -> None:
        super().__init__(verbose=verbose, optionflags=optionflags)
        self.outcomes: dict[int, str | None] = {}

    def report_start(self, out: Any, test: Any, example: doctest.Example) -> None:
        signal.alarm(_EXAMPLE_SECONDS)

    def report_success(self, out: Any, test: Any, example: doctest.Example, got: str) -> None:
        self.outcomes.setdefault(example.lineno, None)

    def report_failure(self, out: Any, test: Any, example: doctest.Example, got: str) -> None:
        self.outcomes[example.lineno] = re.sub(r"0x[0-9a-f]+|line \d+", "", got[:10_000])

    def report_unexpected_exception(self, out: Any, test: Any, example: doctest.Example, exc_info: Any) -> None:
        self.outcomes[example.lineno] = exc_info[0].__name__
