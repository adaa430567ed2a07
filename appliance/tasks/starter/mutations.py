"""The kinds of bug. Each looks at one node, and gives the stretches of text to replace and what to put there."""

import ast
import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache

from appliance.tasks.starter.source import Function, Node, Source

Edit = tuple[int, int, str]
Mutation = Callable[[ast.AST, Source, Function], Iterator[Edit]]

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
_PAIRS = (
    "min/max any/all list/tuple map/filter startswith/endswith lstrip/rstrip lower/upper find/rfind split/rsplit "
    "partition/rpartition keys/values append/extend popleft/pop floor/ceil union/intersection match/search"
)
_MIX_UPS = {one: other for pair in _PAIRS.split() for one, other in itertools.permutations(pair.split("/"))}
_SIMPLE = ast.Assign | ast.AugAssign | ast.Expr | ast.Delete
_ATOM = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Constant


def operator(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    yield from _operators(node, file, _OPERATORS)


def variable(node: ast.AST, file: Source, function: Function) -> Iterator[Edit]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in (names := _variables(function)):
        yield from (_put(file, node, other) for other in names if other != node.id)


def off_by_one(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    if isinstance(node, ast.Constant) and type(value := node.value) is int:
        yield from (_put(file, node, str(value + step)) for step in ((1, -1) if 0 < value < 10 else (1,)))


def constant(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    match node:
        case ast.Constant(value=bool(value)):
            yield _put(file, node, str(not value))
        case ast.Constant(value=int(value)) if not 0 < value < 10:
            yield _put(file, node, str(value // 2 or 2))


def negation(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    yield from _operators(node, file, {"is": ("is not",), "is not": ("is",)})
    match node:
        case ast.UnaryOp(op=ast.Not()):
            yield _put(file, node, file.of(node).removeprefix("not").lstrip())
        case ast.UnaryOp(op=ast.USub()):
            yield _put(file, node, file.of(node)[1:])
        case ast.If(test=test) | ast.IfExp(test=test) if isinstance(test, _ATOM):
            yield _put(file, test, f"not {file.of(test)}")


def wrong_call(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name) as called) if name in _MIX_UPS:
            yield file.end(called) - len(name), file.end(called), _MIX_UPS[name]


def swapped_arguments(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    if isinstance(node, ast.Call | ast.Tuple):
        parts = node.args if isinstance(node, ast.Call) else node.elts
        yield from (_swapped(file, *pair) for pair in itertools.pairwise(parts) if _atoms(*pair))


def swapped_operands(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Mult) and _atoms(node.left, node.right):
        yield _swapped(file, node.left, node.right)


def swapped_branches(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    if isinstance(node, ast.IfExp):
        yield _swapped(file, node.body, node.orelse)
    elif isinstance(node, ast.If) and node.orelse and node.orelse[0].col_offset == node.body[0].col_offset:
        yield _exchanged(file, *((file.start(each[0]), file.end(each[-1])) for each in (node.body, node.orelse)))


def swapped_statements(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    for block in _blocks(node):
        yield from (_swapped(file, *pair) for pair in itertools.pairwise(block) if all(map(_is_simple, pair)))


def dropped_statement(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    yield from _dropped(node, file, _is_simple)


def dropped_guard(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    yield from _dropped(node, file, lambda each: isinstance(each, ast.If) and not each.orelse)


def dropped_condition(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    match node:
        case ast.BoolOp(values=[first, *_] as values):
            yield file.start(first), file.start(values[1]), ""
            yield file.end(values[-2]), file.end(values[-1]), ""
        case ast.comprehension(iter=items, ifs=[*_, last]):
            yield file.end(items), file.end(last), ""


def dropped_argument(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    if isinstance(node, ast.Call):
        parts: list[Node] = [*node.args, *node.keywords]
        for before, each in itertools.pairwise(sorted(parts, key=file.start)):
            if isinstance(each, ast.keyword):
                yield file.end(before), file.end(each), ""


def dropped_call(node: ast.AST, file: Source, function: Function) -> Iterator[Edit]:
    match node:
        case ast.Call(func=ast.Name(), args=[kept], keywords=[]) | ast.Call(func=ast.Attribute(value=kept), args=[]):
            # A bare name on a line of its own would stand out.
            if _atoms(kept) and not any(
                isinstance(each, ast.Expr) and each.value is node for each in ast.walk(function)
            ):
                yield _put(file, node, file.of(kept))


def loop_control(node: ast.AST, file: Source, _: Function) -> Iterator[Edit]:
    if isinstance(node, ast.Break | ast.Continue):
        yield _put(file, node, "continue" if isinstance(node, ast.Break) else "break")


MUTATIONS: dict[str, Mutation] = {
    each.__name__: each
    for each in (
        *(operator, variable, off_by_one, constant, negation, wrong_call, loop_control),
        *(swapped_arguments, swapped_operands, swapped_branches, swapped_statements),
        *(dropped_statement, dropped_guard, dropped_condition, dropped_argument, dropped_call),
    )
}


def _operators(
    node: ast.AST, file: Source, table: dict[str, tuple[str, ...]] | dict[str, tuple[str]]
) -> Iterator[Edit]:
    match node:
        case (
            ast.BinOp(left=left, right=right)
            | ast.AugAssign(target=left, value=right)
            | ast.Compare(left=left, comparators=[right])
            | ast.BoolOp(values=[left, right])
        ):
            start, end = file.end(left), file.start(right)
            old = (between := file.between(start, end)).strip("() \t\r\n")
            yield from ((start, end, between.replace(old, new)) for new in table.get(old, ()))


@lru_cache(16)
def _variables(function: Function) -> list[str]:
    stored = (node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    names = dict.fromkeys([*(each.arg for each in function.args.args), *stored])
    return [name for name in names if name not in ("_", "self", "cls")]


def _put(file: Source, node: Node, new: str) -> Edit:
    return file.start(node), file.end(node), new


def _atoms(*nodes: ast.expr) -> bool:
    return all(isinstance(each, _ATOM) for each in nodes)


def _swapped(file: Source, first: Node, second: Node) -> Edit:
    return _exchanged(file, *((file.start(each), file.end(each)) for each in (first, second)))


def _exchanged(file: Source, first: tuple[int, int], second: tuple[int, int]) -> Edit:
    return first[0], second[1], file.between(*second) + file.between(first[1], second[0]) + file.between(*first)


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    return (block for name in ("body", "orelse", "finalbody") if isinstance(block := getattr(node, name, None), list))


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_simple(statement: ast.stmt) -> bool:
    return isinstance(statement, _SIMPLE) and not _is_text(statement)


def _dropped(node: ast.AST, file: Source, fits: Callable[[ast.stmt], bool]) -> Iterator[Edit]:
    """From its own start to that of the next statement, or from the end of the last, so no gap is left."""
    for block in _blocks(node):
        code = [each for each in block if not _is_text(each)]
        for index, each in enumerate(code if code[1:] else ()):
            if fits(each) and index + 1 < len(code):
                start, end = file.lines(each)
                following = file.lines(code[index + 1])[0]
                yield start, end if file.between(end, following).strip() else max(end, following), ""
            elif fits(each):
                yield file.lines(code[index - 1])[1], file.lines(each)[1], ""
