"""Restoring the official examples where a doctest is one of a task's tests.

A doctest lies in a file of the product, which a fix may change, so the file cannot be protected as a whole.
"""

import ast
import doctest
import warnings
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from appliance.records import FileChange

_Definition = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def holds_a_test(path: str, tests: Collection[str]) -> bool:
    """Return whether one of `tests` is a doctest in this file.

    pytest's id for a doctest begins with its file. unittest's is the dotted name of what it documents.
    """
    if any(test.startswith(f"{path}::") for test in tests):
        return True
    if not path.endswith(".py"):
        return False
    names = path.removesuffix(".py").removesuffix("/__init__").split("/")
    modules = tuple(".".join(names[start:]) + "." for start in range(len(names)))
    return any(f"{test}.".startswith(modules) for test in tests)


def changes_only_examples(gold: Sequence[FileChange], before: Sequence[FileChange]) -> bool:
    """Return whether the bug is in the documentation itself. The examples are then the agent's to correct."""
    return bool(gold) and all(
        _without_documentation(new) == _without_documentation(old) for new, old in zip(gold, before, strict=True)
    )


def with_examples_of(official: FileChange, change: FileChange) -> FileChange:
    """Return `change` with each docstring put back that has lost or altered one of the official examples."""
    if not change.mode or b">>>" not in official.data:
        return change
    if not change.path.endswith(".py"):
        return change if _keeps_examples(_text(official), _text(change)) else official
    try:
        official_definitions = _definitions(official.data)
        definitions = _definitions(change.data)
    except _UNREADABLE:
        # Perhaps it is written for another Python than ours.
        return change if _keeps_examples(_text(official), _text(change)) else official
    edits = []
    for name, original in official_definitions.items():
        docstring = ast.get_docstring(original) or ""
        if ">>>" not in docstring or name not in definitions:
            continue
        if not _keeps_examples(docstring, ast.get_docstring(definitions[name]) or ""):
            literal = repr(ast.get_docstring(original, clean=False))
            edits.append(_docstring_edit(change.data, definitions[name], literal))
    data = change.data
    for start, end, replacement in sorted(edits, reverse=True):
        data = data[:start] + replacement + data[end:]
    return replace(change, data=data)


def _docstring_edit(source: bytes, definition: _Definition, literal: str) -> tuple[int, int, bytes]:
    """Return the start, the end and the new bytes of an edit that sets a docstring.

    Where it replaces one, the lines below keep their numbers.
    """
    text = literal.encode("ascii", "backslashreplace")
    if not definition.body:
        return 0, 0, text + b"\n"
    first = definition.body[0]
    lines = source.splitlines(keepends=True)

    def offset(line: int, column: int) -> int:
        if line == 1 and source.startswith(BOM_UTF8):
            column += len(BOM_UTF8)
        return sum(map(len, lines[: line - 1])) + column

    if ast.get_docstring(definition) is None:
        top = min(node.lineno for node in [first, *getattr(first, "decorator_list", [])])
        start = offset(top, first.col_offset)
        indent = source[offset(top, 0) : start]
        separator = b"; " if indent.strip() else b"\n" + indent
        return start, start, text + separator
    assert first.end_lineno and first.end_col_offset is not None
    padding = b"\n" * (first.end_lineno - first.lineno)
    start = offset(first.lineno, first.col_offset)
    end = offset(first.end_lineno, first.end_col_offset)
    return start, end, b"(" + text + padding + b")"


def _keeps_examples(official: str, text: str) -> bool:
    """Return whether `text` begins with the official examples.

    New examples may follow them. One that came before could change what the official ones see.
    """
    try:
        wanted = _examples(official)
        found = _examples(text)
    except ValueError:
        return official == text
    return found[: len(wanted)] == wanted


def _examples(text: str) -> list[tuple[str, str]]:
    return [(example.source, example.want) for example in doctest.DocTestParser().get_examples(text)]


def _text(file: FileChange) -> str:
    return file.data.decode(errors="replace").replace("\r\n", "\n")


def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _definitions(source: bytes) -> dict[str, _Definition]:
    """Return the module, its classes and its functions by dotted name. Of two with one name, the later one counts."""
    return dict(_walk_definitions(_parse(source), ""))


def _walk_definitions(node: ast.AST, name: str) -> Iterator[tuple[str, _Definition]]:
    if isinstance(node, _Definition):
        name += f".{getattr(node, 'name', '')}"
        # A property's setter has the name of its getter, which holds the examples.
        decorators = getattr(node, "decorator_list", [])
        if not any(getattr(decorator, "attr", "") in ("setter", "deleter") for decorator in decorators):
            yield name, node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _walk_definitions(child, name)


def _without_documentation(file: FileChange) -> object:
    """Return what is left of a file without its documentation, in a form that can be compared."""
    if file.path.endswith((".rst", ".md", ".txt")) and b">>>" in file.data:
        return None
    try:
        tree = _parse(file.data) if file.path.endswith(".py") else None
    except _UNREADABLE:
        tree = None
    if not tree:
        return file
    for _, definition in list(_walk_definitions(tree, "")):
        if ast.get_docstring(definition) is not None:
            del definition.body[0]
    return ast.dump(tree)
