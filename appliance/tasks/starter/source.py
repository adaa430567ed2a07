"""A Python file as text and as a tree, with the place of each node in the text."""

import ast
import warnings
from collections.abc import Iterator
from functools import cached_property

Function = ast.FunctionDef | ast.AsyncFunctionDef
Node = ast.expr | ast.stmt | ast.keyword

_MAX_BYTES = 2 << 20


class Source:
    """Places count UTF-8 bytes, as Python's own do."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.data = text.encode()
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(text.removeprefix("\ufeff"))
        self._starts = [0]
        for line in self.data.splitlines(keepends=True):
            self._starts.append(self._starts[-1] + len(line))
        self._starts[0] = len("\ufeff".encode()) * text.startswith("\ufeff")

    @cached_property
    def functions(self) -> dict[str, Function]:
        """By `name` or `Class.name`. A name that is defined twice, as for a property's setter, is the first's."""
        return dict(list(definitions(self.tree))[::-1])

    def start(self, node: Node) -> int:
        return self._starts[node.lineno - 1] + node.col_offset

    def end(self, node: Node) -> int:
        return self._starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def of(self, node: Node) -> str:
        return self.between(self.start(node), self.end(node))

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def lines(self, first: ast.stmt, last: ast.stmt | None = None) -> tuple[int, int]:
        """The whole lines of these statements, with any decorators."""
        top = min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))
        return self._starts[top - 1], self._starts[(last or first).end_lineno or 0]

    def replaced(self, start: int, end: int, new: str) -> str:
        return (self.data[:start] + new.encode() + self.data[end:]).decode()


def parse_source(content: bytes | str) -> Source | None:
    """None unless it is Python, in UTF-8, and of a size that somebody wrote."""
    try:
        return None if len(content) > _MAX_BYTES else Source(content if isinstance(content, str) else content.decode())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, Function]]:
    """A function inside a function counts as a part of that."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from definitions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.stmt | ast.excepthandler):
            yield from definitions(child, prefix)


def holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)
