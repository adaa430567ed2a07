"""Puts one small bug into a function. Every other character of the source stays as it was."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

_OPERATORS = {
    "+": ("-", "*"),
    "-": ("+",),
    "*": ("+", "-"),
    "/": ("*",),
    "//": ("%",),
    "%": ("//",),
    "**": ("*",),
    "+=": ("-=",),
    "*=": ("+=",),
    "==": ("!=",),
    "!=": ("==",),
    "<": (">", "<="),
    ">": ("<", ">="),
    "<=": (">=", "<"),
    ">=": ("<=", ">"),
    "and": ("or",),
    "or": ("and",),
    "in": ("not in",),
    "not in": ("in",),
}


@dataclass(frozen=True)
class Bug:
    kind: str
    """`operator`, `variable`, `off_by_one` or `constant`."""
    source: str


def bugs(source: str) -> list[Bug]:
    """Each way to break the function in `source`. Some may change nothing that a test could see."""
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    text = source.encode()
    line_starts = [0]
    for line in text.splitlines(keepends=True):
        line_starts.append(line_starts[-1] + len(line))

    def start(node: ast.expr) -> int:
        return line_starts[node.lineno - 1] + node.col_offset

    def end(node: ast.expr) -> int:
        return line_starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def changed(kind: str, first: int, last: int, new: str) -> Bug:
        return Bug(kind, (text[:first] + new.encode() + text[last:]).decode())

    found = []
    for node in (each for statement in function.body for each in ast.walk(statement)):
        if operands := _operands(node):
            first, last = end(operands[0]), start(operands[1])
            between = text[first:last].decode()
            old = between.strip("() \n")
            found += [changed("operator", first, last, between.replace(old, new)) for new in _OPERATORS.get(old, ())]
        if isinstance(node, ast.expr):
            found += [changed(kind, start(node), end(node), new) for kind, new in _replacements(node, function)]
    return list(dict.fromkeys(found))


def _operands(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    match node:
        case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
            return left, right
        case ast.Compare(left=left, comparators=[right]) | ast.BoolOp(values=[left, right]):
            return left, right
    return None


def _replacements(node: ast.expr, function: ast.FunctionDef) -> Iterator[tuple[str, str]]:
    match node:
        case ast.Constant(value=bool(value)):
            yield "constant", str(not value)
        case ast.Constant(value=int(value)):
            yield "off_by_one", str(value + 1)
            yield ("off_by_one", str(value - 1)) if 0 < value < 10 else ("constant", str(value // 2 or 2))
        case ast.Name(id=name, ctx=ast.Load()) if name in (names := _variables(function)):
            yield from (("variable", other) for other in names if other != name)


def _variables(function: ast.FunctionDef) -> list[str]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return list(dict.fromkeys([*(each.arg for each in function.args.args), *(n.id for n in names if n.id != "_")]))
