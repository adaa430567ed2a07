"""The kinds of bug. Each mutation looks at one node, and yields the spans of text to replace and what to put there.

A mutation's name is stored in task files as the column `bug`, so it must not change.
"""

import ast
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from appliance.tasks.starter.source import FunctionNode, Node, PythonSource

Replacement = tuple[int, int, str]
"""The start and end offsets of a span, and its new text."""
Mutation = Callable[[ast.AST, PythonSource, FunctionNode], Iterator[Replacement]]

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
_IDENTITY_OPERATORS = {"is": ("is not",), "is not": ("is",)}
_CONFUSABLE_CALLS = (
    "min/max any/all list/tuple map/filter startswith/endswith lstrip/rstrip lower/upper find/rfind split/rsplit "
    "partition/rpartition keys/values append/extend popleft/pop floor/ceil union/intersection match/search"
)
_WRONG_CALLS = {
    right: wrong for pair in _CONFUSABLE_CALLS.split() for right, wrong in itertools.permutations(pair.split("/"))
}
_SIMPLE_STATEMENT = ast.Assign | ast.AugAssign | ast.Expr | ast.Delete
_ATOM = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Constant
"""The expressions that can be moved without parentheses."""


def operator(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    yield from _operator_replacements(node, file, _OPERATORS)


def variable(node: ast.AST, file: PythonSource, function: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        names = _variable_names(function)
        if node.id in names:
            yield from (_replace_node(file, node, other) for other in names if other != node.id)


def off_by_one(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield _replace_node(file, node, str(node.value + 1))
        if 0 < node.value < 10:
            yield _replace_node(file, node, str(node.value - 1))


def constant(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    match node:
        case ast.Constant(value=bool(value)):
            yield _replace_node(file, node, str(not value))
        case ast.Constant(value=int(value)) if not 0 < value < 10:
            yield _replace_node(file, node, str(value // 2 or 2))


def negation(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    yield from _operator_replacements(node, file, _IDENTITY_OPERATORS)
    match node:
        case ast.UnaryOp(op=ast.Not()):
            yield _replace_node(file, node, file.text_of(node).removeprefix("not").lstrip())
        case ast.UnaryOp(op=ast.USub()):
            yield _replace_node(file, node, file.text_of(node)[1:])
        case ast.If(test=test) | ast.IfExp(test=test) if isinstance(test, _ATOM):
            yield _replace_node(file, test, f"not {file.text_of(test)}")


def wrong_call(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name) as callee) if name in _WRONG_CALLS:
            yield file.end(callee) - len(name), file.end(callee), _WRONG_CALLS[name]


def swapped_arguments(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.Call | ast.Tuple):
        arguments = node.args if isinstance(node, ast.Call) else node.elts
        for first, second in itertools.pairwise(arguments):
            if _are_atoms(first, second):
                yield _swap_nodes(file, first, second)


def swapped_operands(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Mult) and _are_atoms(node.left, node.right):
        yield _swap_nodes(file, node.left, node.right)


def swapped_branches(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.IfExp):
        yield _swap_nodes(file, node.body, node.orelse)
    elif isinstance(node, ast.If) and node.orelse and node.orelse[0].col_offset == node.body[0].col_offset:
        then_span = (file.start(node.body[0]), file.end(node.body[-1]))
        else_span = (file.start(node.orelse[0]), file.end(node.orelse[-1]))
        yield _swap_spans(file, then_span, else_span)


def swapped_statements(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    for block in _blocks(node):
        for first, second in itertools.pairwise(block):
            if _is_simple(first) and _is_simple(second):
                yield _swap_nodes(file, first, second)


def dropped_statement(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    yield from _statement_removals(node, file, _is_simple)


def dropped_guard(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    yield from _statement_removals(node, file, _is_guard)


def dropped_condition(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    match node:
        case ast.BoolOp(values=[first, *_] as values):
            yield file.start(first), file.start(values[1]), ""
            yield file.end(values[-2]), file.end(values[-1]), ""
        case ast.comprehension(iter=items, ifs=[*_, last]):
            yield file.end(items), file.end(last), ""


def dropped_argument(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.Call):
        arguments: list[Node] = [*node.args, *node.keywords]
        for previous, argument in itertools.pairwise(sorted(arguments, key=file.start)):
            if isinstance(argument, ast.keyword):
                yield file.end(previous), file.end(argument), ""


def dropped_call(node: ast.AST, file: PythonSource, function: FunctionNode) -> Iterator[Replacement]:
    match node:
        case ast.Call(func=ast.Name(), args=[kept], keywords=[]) | ast.Call(func=ast.Attribute(value=kept), args=[]):
            # A bare name on a line of its own would stand out.
            if _are_atoms(kept) and not _is_whole_statement(node, function):
                yield _replace_node(file, node, file.text_of(kept))


def loop_control(node: ast.AST, file: PythonSource, _: FunctionNode) -> Iterator[Replacement]:
    if isinstance(node, ast.Break | ast.Continue):
        yield _replace_node(file, node, "continue" if isinstance(node, ast.Break) else "break")


MUTATIONS: dict[str, Mutation] = {
    "operator": operator,
    "variable": variable,
    "off_by_one": off_by_one,
    "constant": constant,
    "negation": negation,
    "wrong_call": wrong_call,
    "loop_control": loop_control,
    "swapped_arguments": swapped_arguments,
    "swapped_operands": swapped_operands,
    "swapped_branches": swapped_branches,
    "swapped_statements": swapped_statements,
    "dropped_statement": dropped_statement,
    "dropped_guard": dropped_guard,
    "dropped_condition": dropped_condition,
    "dropped_argument": dropped_argument,
    "dropped_call": dropped_call,
}
"""The mutations by their stored names. Their order decides which bugs a seeded shuffle picks."""


def _operator_replacements(
    node: ast.AST, file: PythonSource, wrong_operators: Mapping[str, tuple[str, ...]]
) -> Iterator[Replacement]:
    match node:
        case (
            ast.BinOp(left=left, right=right)
            | ast.AugAssign(target=left, value=right)
            | ast.Compare(left=left, comparators=[right])
            | ast.BoolOp(values=[left, right])
        ):
            start = file.end(left)
            end = file.start(right)
            between = file.between(start, end)
            old = between.strip("() \t\r\n")
            for new in wrong_operators.get(old, ()):
                yield start, end, between.replace(old, new)


@lru_cache(16)
def _variable_names(function: FunctionNode) -> list[str]:
    parameters = [argument.arg for argument in function.args.args]
    assigned = [
        node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    return [name for name in dict.fromkeys(parameters + assigned) if name not in ("_", "self", "cls")]


def _replace_node(file: PythonSource, node: Node, new: str) -> Replacement:
    return file.start(node), file.end(node), new


def _swap_nodes(file: PythonSource, first: Node, second: Node) -> Replacement:
    return _swap_spans(file, (file.start(first), file.end(first)), (file.start(second), file.end(second)))


def _swap_spans(file: PythonSource, first: tuple[int, int], second: tuple[int, int]) -> Replacement:
    separator = file.between(first[1], second[0])
    return first[0], second[1], file.between(*second) + separator + file.between(*first)


def _statement_removals(
    node: ast.AST, file: PythonSource, is_removable: Callable[[ast.stmt], bool]
) -> Iterator[Replacement]:
    """Yield the removal of each such statement with the blank lines beside it, so that no gap shows where it was."""
    for block in _blocks(node):
        code = [statement for statement in block if not _is_docstring(statement)]
        if len(code) < 2:
            continue
        for index, statement in enumerate(code):
            if not is_removable(statement):
                continue
            start, end = file.line_span(statement)
            if index + 1 < len(code):
                next_start, _ = file.line_span(code[index + 1])
                if not file.between(end, next_start).strip():
                    end = max(end, next_start)
            else:
                _, start = file.line_span(code[index - 1])
            yield start, end, ""


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(node, field, None)
        if isinstance(block, list):
            yield block


def _are_atoms(*nodes: ast.expr) -> bool:
    return all(isinstance(node, _ATOM) for node in nodes)


def _is_whole_statement(call: ast.Call, function: FunctionNode) -> bool:
    return any(isinstance(node, ast.Expr) and node.value is call for node in ast.walk(function))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_simple(statement: ast.stmt) -> bool:
    return isinstance(statement, _SIMPLE_STATEMENT) and not _is_docstring(statement)


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and not statement.orelse
