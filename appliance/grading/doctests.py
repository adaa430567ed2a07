"""Putting the official examples back where a doctest is one of the tests. Its file is the product's, and stays open."""

import ast
import doctest
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from appliance.records import FileChange

_Owner = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def holds_a_test(path: str, tests: Collection[str]) -> bool:
    """By pytest's name for a doctest, or by unittest's, which is the dotted name of what it documents."""
    if any(test.startswith(f"{path}::") for test in tests):
        return True
    if not path.endswith(".py"):
        return False
    names = path.removesuffix(".py").removesuffix("/__init__").split("/")
    modules = tuple(".".join(names[start:]) + "." for start in range(len(names)))
    return any(f"{test}.".startswith(modules) for test in tests)


def changes_only_examples(gold: Sequence[FileChange], before: Sequence[FileChange]) -> bool:
    """Whether the bug is in the documentation itself. The examples are then the agent's to correct."""
    return bool(gold) and all(_code(new) == _code(old) for new, old in zip(gold, before, strict=True))


def with_examples_of(official: FileChange, change: FileChange) -> FileChange:
    """`change` with each docstring put back that has lost or altered one of the official examples."""
    if not change.mode or b">>>" not in official.data:
        return change
    if not change.path.endswith(".py"):
        return change if _keeps_examples(_text(official), _text(change)) else official
    try:
        wanted, owners = _owners(official.data), _owners(change.data)
    except _UNREADABLE:
        # Perhaps it is written for another Python than ours.
        return change if _keeps_examples(_text(official), _text(change)) else official
    edits = []
    for name, model in wanted.items():
        text = ast.get_docstring(model) or ""
        if ">>>" in text and name in owners and not _keeps_examples(text, ast.get_docstring(owners[name]) or ""):
            edits += _edit(change.data, owners[name], repr(ast.get_docstring(model, clean=False)))
    data = change.data
    for start, end, literal in sorted(edits, reverse=True):
        data = data[:start] + literal + data[end:]
    return replace(change, data=data)


def _edit(source: bytes, owner: _Owner, literal: str) -> list[tuple[int, int, bytes]]:
    """The bytes to replace. The lines below keep their numbers."""
    if not owner.body:
        return [(0, 0, literal.encode("ascii", "backslashreplace") + b"\n")]
    first, lines = owner.body[0], source.splitlines(keepends=True)
    mark = 3 * source.startswith(b"\xef\xbb\xbf")
    text = literal.encode("ascii", "backslashreplace")

    def offset(line: int, column: int) -> int:
        return sum(map(len, lines[: line - 1])) + column + mark * (line == 1)

    if ast.get_docstring(owner) is None:
        top = min(each.lineno for each in [first, *getattr(first, "decorator_list", [])])
        start = offset(top, first.col_offset)
        indent = source[offset(top, 0) : start]
        return [(start, start, text + (b"; " if indent.strip() else b"\n" + indent))]
    assert first.end_lineno and first.end_col_offset is not None
    padding = b"\n" * (first.end_lineno - first.lineno)
    span = offset(first.lineno, first.col_offset), offset(first.end_lineno, first.end_col_offset)
    return [(*span, b"(" + text + padding + b")")]


def _keeps_examples(official: str, text: str) -> bool:
    """New examples may follow. One that came before could change what the official ones see."""
    try:
        wanted, found = _examples(official), _examples(text)
    except ValueError:
        return official == text
    return found[: len(wanted)] == wanted


def _examples(text: str) -> list[tuple[str, str]]:
    return [(each.source, each.want) for each in doctest.DocTestParser().get_examples(text)]


def _text(file: FileChange) -> str:
    return file.data.decode(errors="replace").replace("\r\n", "\n")


def _parsed(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _owners(source: bytes) -> dict[str, _Owner]:
    """By dotted name. Of two definitions, the later one counts."""
    return dict(_walk(_parsed(source), ""))


def _walk(node: ast.AST, name: str) -> Iterator[tuple[str, _Owner]]:
    if isinstance(node, _Owner):
        name += f".{getattr(node, 'name', '')}"
        # A property's setter has the name of its getter, which holds the examples.
        if not any(getattr(each, "attr", "") in ("setter", "deleter") for each in getattr(node, "decorator_list", [])):
            yield name, node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _walk(child, name)


def _code(file: FileChange) -> object:
    """What is left of a file without its documentation."""
    if file.path.endswith((".rst", ".md", ".txt")) and b">>>" in file.data:
        return None
    try:
        tree = _parsed(file.data) if file.path.endswith(".py") else None
    except _UNREADABLE:
        tree = None
    if not tree:
        return file
    for _, owner in list(_walk(tree, "")):
        if ast.get_docstring(owner) is not None:
            del owner.body[0]
    return ast.dump(tree)
