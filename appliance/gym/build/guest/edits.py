"""Ways to make a script shorter. Each may break it, so the reducer runs the result."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .scripts import Result

_PINS_THE_RUN = re.compile(r"(?i)time|date|clock|freez|seed")
"""Without such a context or call, a script may pass now and fail on another day."""
_SHORT_CONSTANT = 12
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Edit:
    """Replaces `block[start:end]`, and puts an expression in the place of a variable."""

    block: list[ast.stmt]
    start: int
    end: int
    new: tuple[ast.stmt, ...] = ()
    inlined: tuple[str, ast.expr] | None = None

    def apply(self, tree: ast.Module) -> None:
        self.block[self.start : self.end] = self.new
        if not self.block:
            self.block.append(ast.Pass())
        if self.inlined:
            _Inliner(*self.inlined).visit(tree)


def cut_after(tree: ast.Module, line: int) -> None:
    """Remove all that follows the failing statement."""
    for block in list(_blocks(tree)):
        for index, statement in enumerate(block):
            if _holds(statement, line):
                del block[index + 1 :]


def unrollings(tree: ast.Module, failure: Result) -> Iterator[Edit]:
    """A loop becomes its failing round."""
    for block, index, loop in _statements(tree):
        if isinstance(loop, ast.For) and _holds(loop, failure.line):
            names = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
            if all(name in failure.values for name in names):
                settings = [each for name in names for each in _assignment(name, failure)]
                yield Edit(block, index, index + 1, (*settings, *loop.body))


def check_removals(tree: ast.Module, failure: Result) -> Iterator[Edit]:
    """All of a block's passing assertions at once, which spares many runs."""
    for block in _blocks(tree):
        kept = [each for each in block if not isinstance(each, ast.Assert) or _holds(each, failure.line)]
        if len(kept) < len(block):
            yield Edit(block, 0, len(block), tuple(kept))


def removals(tree: ast.Module, failure: Result) -> Iterator[Edit]:
    """Runs of statements, the long ones first, and the later ones before those that they may need."""
    for size in (16, 4, 1):
        for block in _blocks(tree):
            last = len(block) - _holds(block[-1], failure.line)
            for end in range(last, size - 1, -size):
                run = block[end - size : end]
                if not any(_holds(each, failure.line) or _pins_the_run(each) for each in run):
                    yield Edit(block, end - size, end)


def unwrappings(tree: ast.Module, failure: Result) -> Iterator[Edit]:
    """A `with`, `if` or `try` becomes its body."""
    for block, index, statement in _statements(tree):
        if isinstance(statement, ast.With | ast.If | ast.Try) and not _pins_the_run(statement):
            yield Edit(block, index, index + 1, tuple(statement.body))


def foldings(tree: ast.Module, failure: Result) -> Iterator[Edit]:
    """A variable is given its value, in the place of the code that works it out."""
    for block, index, name, _ in _sole_assignments(tree):
        if name in failure.values:
            yield Edit(block, index, index + 1, tuple(_assignment(name, failure)))


def inlinings(tree: ast.Module, failure: Result) -> Iterator[Edit]:
    """A variable that is read once, or that is a short constant, is replaced by its expression."""
    reads = _reads(tree)
    for block, index, name, value in _sole_assignments(tree):
        if reads[name] == 1 or (isinstance(value, ast.Constant) and len(repr(value.value)) <= _SHORT_CONSTANT):
            yield Edit(block, index, index + 1, inlined=(name, value))


def tidied(tree: ast.Module) -> str:
    """The script without the imports, definitions and constants that nothing reads, and with its imports first."""
    while _drop_unread(tree):
        pass
    imports = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
    others = [each for each in tree.body if each not in imports]
    return "\n".join(
        [*dict.fromkeys(map(ast.unparse, imports)), *(ast.unparse(ast.fix_missing_locations(each)) for each in others)]
    )


def _drop_unread(tree: ast.Module) -> bool:
    reads = _reads(tree)
    dropped = False
    for block in list(_blocks(tree, into_definitions=False)):
        for statement in list(block):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                names = statement.names
                names[:] = [each for each in names if each.name == "*" or reads[_imported_name(each)]]
                unread = not names
            elif isinstance(statement, _DEFINITIONS):
                unread = not reads[statement.name] and not statement.decorator_list
            else:
                unread = _is_unread_constant(statement, reads)
            if unread:
                block.remove(statement)
                dropped = True
        if not block:
            block.append(ast.Pass())
    return dropped


def _imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _is_unread_constant(statement: ast.stmt, reads: Counter[str]) -> bool:
    if not isinstance(statement, ast.Assign) or any(isinstance(each, ast.Call) for each in ast.walk(statement)):
        return False
    return all(isinstance(target, ast.Name) and not reads[target.id] for target in statement.targets)


class _Inliner(ast.NodeTransformer):
    def __init__(self, name: str, value: ast.expr) -> None:
        self._name = name
        self._value = value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._value if node.id == self._name else node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        """`f(*[1, 2], **{"a": 3})` becomes `f(1, 2, a=3)`."""
        self.generic_visit(node)
        node.args = [each for argument in node.args for each in _spread(argument)]
        node.keywords = [each for keyword in node.keywords for each in _spread_keywords(keyword)]
        return node


def _spread(argument: ast.expr) -> list[ast.expr]:
    if isinstance(argument, ast.Starred) and isinstance(argument.value, ast.List | ast.Tuple):
        return argument.value.elts
    return [argument]


def _spread_keywords(keyword: ast.keyword) -> list[ast.keyword]:
    if keyword.arg or not isinstance(keyword.value, ast.Dict):
        return [keyword]
    names = [str(key.value) if isinstance(key, ast.Constant) else "" for key in keyword.value.keys]
    return list(map(ast.keyword, names, keyword.value.values)) if all(map(str.isidentifier, names)) else [keyword]


def _assignment(name: str, failure: Result) -> list[ast.stmt]:
    code, imports = failure.values[name]
    return ast.parse("\n".join([*imports, f"{name} = {code}"])).body


def _sole_assignments(tree: ast.Module) -> Iterator[tuple[list[ast.stmt], int, str, ast.expr]]:
    names = (each for each in ast.walk(tree) if isinstance(each, ast.Name))
    writes = Counter(each.id for each in names if not isinstance(each.ctx, ast.Load))
    for block, index, statement in _statements(tree):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if writes[name] == 1:
                yield block, index, name, value


def _reads(tree: ast.Module) -> Counter[str]:
    reads = Counter(
        each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and type(each.ctx) is not ast.Store
    )
    reads.update(getattr(each.target, "id", "") for each in ast.walk(tree) if isinstance(each, ast.AugAssign))
    return reads


def _pins_the_run(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        calls = [getattr(item.context_expr, "func", item.context_expr) for item in statement.items]
        patches = [item for item in statement.items if "patch" in ast.unparse(item)]
        return any(_PINS_THE_RUN.search(ast.unparse(each)) for each in (*calls, *patches))
    return isinstance(statement, ast.Expr) and ".seed(" in ast.unparse(statement)


def _statements(tree: ast.Module) -> Iterator[tuple[list[ast.stmt], int, ast.stmt]]:
    for block in _blocks(tree, into_definitions=False):
        for index, statement in enumerate(block):
            yield block, index, statement


def _blocks(node: ast.AST, into_definitions: bool = True) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(node, field, [])
        if block:
            yield block
        for statement in block:
            if into_definitions or not isinstance(statement, _DEFINITIONS):
                yield from _blocks(statement, into_definitions)


def _holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)
