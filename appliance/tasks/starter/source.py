"""A Python file as text and as a syntax tree, with the position of each node in the text."""

import ast
import warnings
from collections.abc import Iterator
from functools import cached_property

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
Node = ast.expr | ast.stmt | ast.keyword

_MAX_BYTES = 2 << 20
_BYTE_ORDER_MARK = "\ufeff"


class PythonSource:
    """A parsed Python file. Offsets count UTF-8 bytes, as those of Python's own syntax trees do."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.data = text.encode()
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(text.removeprefix(_BYTE_ORDER_MARK))
        self._line_starts = [0]
        for line in self.data.splitlines(keepends=True):
            self._line_starts.append(self._line_starts[-1] + len(line))
        if text.startswith(_BYTE_ORDER_MARK):
            self._line_starts[0] = len(_BYTE_ORDER_MARK.encode())

    @cached_property
    def functions(self) -> dict[str, FunctionNode]:
        """The functions by `name` or `Class.name`. Of two with one name, as for a property's setter, the first wins."""
        return dict(reversed(list(function_definitions(self.tree))))

    def start(self, node: Node) -> int:
        return self._line_starts[node.lineno - 1] + node.col_offset

    def end(self, node: Node) -> int:
        return self._line_starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def text_of(self, node: Node) -> str:
        return self.between(self.start(node), self.end(node))

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def line_span(self, first: ast.stmt, last: ast.stmt | None = None) -> tuple[int, int]:
        """Return the offsets of the whole lines from statement `first` to `last`, with any decorators."""
        top_line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
        bottom_line = (last or first).end_lineno or 0
        return self._line_starts[top_line - 1], self._line_starts[bottom_line]

    def with_replacement(self, start: int, end: int, new: str) -> str:
        """Return the file's text with `new` between these offsets."""
        return (self.data[:start] + new.encode() + self.data[end:]).decode()


def parse_source(content: bytes | str) -> PythonSource | None:
    """Parse a file. Returns None unless it is Python, in UTF-8, and small enough to have been written by hand."""
    if len(content) > _MAX_BYTES:
        return None
    try:
        return PythonSource(content if isinstance(content, str) else content.decode())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def function_definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, FunctionNode]]:
    """Yield each function and method with its dotted name. A nested function counts as a part of the outer one."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FunctionNode):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from function_definitions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.stmt | ast.excepthandler):
            yield from function_definitions(child, prefix)


def body_without_docstring(node: FunctionNode | ast.ClassDef) -> list[ast.stmt]:
    first = 0 if ast.get_docstring(node) is None else 1
    return node.body[first:]
