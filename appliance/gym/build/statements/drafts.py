"""Writes one case of a test out as a script, with its imports, fixtures and set-up. Only a run shows if it works."""

import ast
import builtins
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy

from appliance.gym.build.standalone import OWNERS, Plain
from appliance.tasks.starter.source import Function

Parameters = Mapping[str, tuple[str, Sequence[str]]]
"""For each argument of a parametrised test, an expression and the imports that it needs."""

_SET_UP = ("setUpClass", "setup_class", "setUp", "setup_method", "setup")
_MODULE_SET_UP = ("setUpModule", "setup_module", "setup_function")
_PYTEST_FIXTURES = {
    "tmp_path": "import pathlib, tempfile\ntmp_path = pathlib.Path(tempfile.mkdtemp())",
    "monkeypatch": "import pytest\nmonkeypatch = pytest.MonkeyPatch()",
}
_ONLY_FOR_THE_RUNNER = re.compile(r"(^|\.)(mark\.|skip|xfail|parametrize|filterwarnings)")


def draft(top_level: Sequence[ast.stmt], name: str, parameters: Parameters) -> str:
    """The script for the test `name` or `Class.name`. Empty if it needs something that only its runner has."""
    owner, _, function = name.rpartition(".")
    members = [member for each in _lineage(top_level, owner.rpartition(".")[2]) for member in each.body]
    functions = {each.name: each for each in (*top_level, *members) if isinstance(each, Function)}
    try:
        body = _Writer(functions, parameters, _marks(top_level)).body(functions[function], members)
    except LookupError:
        return ""
    is_async = isinstance(functions[function], ast.AsyncFunctionDef)
    imports = ast.parse("\n".join(["import unittest", *(line for _, lines in parameters.values() for line in lines)]))
    around = [each for each in top_level if not _is_for_the_runner(each)]
    # An attribute must not take the name of a variable.
    plain = Plain({name for each in (*_needed(around, body), *body) for name in _bound(each)} | set(vars(builtins)))
    body = _statements(plain, body)
    attributes = [each for member in members for each in _as_global(member, plain)]
    around = _statements(Plain(()), deepcopy(_needed([*imports.body, *around, *attributes], body)))
    if is_async:
        main = ast.parse("import asyncio\nasync def main(): pass\nasyncio.run(main())").body
        main[1].body = body  # type: ignore[attr-defined]
        body = main
    script = ast.unparse(ast.fix_missing_locations(ast.Module([*around, *body], [])))
    # The test's variables are now the script's.
    return script if is_async else re.sub(r"(?m)^(    )nonlocal ", r"\1global ", script)


class _Writer:
    """Puts a test's body after its set-up, and inside its fixtures. Raises `LookupError` for an unknown fixture."""

    def __init__(self, functions: Mapping[str, Function], parameters: Parameters, marks: Collection[str]) -> None:
        self._functions = functions
        self._marks = marks
        self._parameters = parameters
        self._fixtures = {_fixture_name(each): each for each in functions.values() if _fixture_name(each)}

    def body(self, test: Function, members: Sequence[ast.stmt]) -> list[ast.stmt]:
        arguments = _arguments(test)
        body = _code(test)
        for decorator in reversed(test.decorator_list):
            text = ast.unparse(decorator)
            if "usefixtures" in text:
                arguments += re.findall(r"'(\w+)'", text)
            elif self._is_context_manager(decorator):
                mock = ast.Name(arguments.pop(0), ast.Store()) if _passes_a_mock(decorator) else None
                body = [ast.With([ast.withitem(deepcopy(decorator), mock)], body, lineno=0)]
        set_up = [self._functions[name] for name in _MODULE_SET_UP if name in self._functions]
        set_up += [each for name in _SET_UP for each in members if isinstance(each, Function) and each.name == name]
        body = [*(statement for each in set_up for statement in _code(each)), *body]
        automatic = [name for name, each in self._fixtures.items() if "autouse=True" in _decorators(each)]
        # The test may well do without one that cannot be written out.
        automatic = [name for name in automatic if all(map(self._is_known, self._in_order([name], [])))]
        for name in reversed(self._in_order([*automatic, *arguments], [])):
            body = self._provided(name, body)
        return body

    def _is_context_manager(self, decorator: ast.expr) -> bool:
        """The decorators of mock and freezegun are. A mark is not, nor is a bare name such as `@needs_numpy`."""
        called = ast.unparse(decorator.func) if isinstance(decorator, ast.Call) else ""
        return bool(called) and called not in self._marks and not _ONLY_FOR_THE_RUNNER.search(called)

    def _is_known(self, name: str) -> bool:
        return name in self._fixtures or name in self._parameters or name in _PYTEST_FIXTURES

    def _in_order(self, names: Sequence[str], seen: list[str]) -> list[str]:
        """Each name after the fixtures that it needs."""
        order = []
        for name in names:
            if name not in seen and name != "request":
                seen.append(name)
                fixture = self._fixture(name)
                order += [*self._in_order(_arguments(fixture) if fixture else [], seen), name]
        return order

    def _fixture(self, name: str) -> Function | None:
        """A test's own parameter overrides a fixture of that name, unless the fixture takes it."""
        fixture = self._fixtures.get(name)
        return None if fixture and name in self._parameters and "request" not in _arguments(fixture) else fixture

    def _provided(self, name: str, rest: list[ast.stmt]) -> list[ast.stmt]:
        fixture = self._fixture(name)
        if not fixture:
            code = f"{name} = {self._parameters[name][0]}" if name in self._parameters else _PYTEST_FIXTURES[name]
            return [*ast.parse(code).body, *rest]
        body = _code(fixture)
        if name in self._parameters:
            code = ast.unparse(ast.Module(body, [])).replace("request.param", f"({self._parameters[name][0]})")
            body = ast.parse(code).body
        return body if _continue_at_result(body, name, rest) else [*body, *rest]


def _marks(top_level: Sequence[ast.stmt]) -> set[str]:
    """A test file's own names for marks, as in `cases = pytest.mark.parametrize`."""
    assignments = [each for each in top_level if isinstance(each, ast.Assign)]
    marks = [each for each in assignments if _ONLY_FOR_THE_RUNNER.search(ast.unparse(each.value).partition("(")[0])]
    return {name for each in marks for name in _bound(each)}


def _continue_at_result(block: list[ast.stmt], name: str, rest: list[ast.stmt]) -> bool:
    """Put `rest` where a fixture yields or returns, in the place of its tear-down."""
    for index, statement in enumerate(block):
        match statement:
            case ast.Return(value=value) | ast.Expr(value=ast.Yield(value=value)):
                result = ast.unparse(value) if value else "None"
                block[index:] = [*ast.parse(f"{name} = {result}" if result != name else "").body, *rest]
                return True
            case ast.With(body=body) | ast.Try(body=body) if _continue_at_result(body, name, rest):
                del block[index + 1 :]
                return True
    return False


def _lineage(top_level: Sequence[ast.stmt], name: str) -> Iterator[ast.ClassDef]:
    """A class after its bases, so that a later member overrides an earlier one."""
    for index, each in enumerate(top_level):
        if isinstance(each, ast.ClassDef) and each.name == name:
            for base in reversed(each.bases):
                yield from _lineage(top_level[:index], ast.unparse(base))
            yield each


def _as_global(member: ast.stmt, plain: Plain) -> list[ast.stmt]:
    """A class's attribute or helper method, as a variable or a function of the script."""
    match member:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return ast.parse(f"{plain.variable(name)} = {ast.unparse(value)}").body
        case ast.FunctionDef() if not _is_for_the_runner(member):
            function = deepcopy(member)
            function.name = plain.variable(member.name)
            function.args.args = [each for each in function.args.args if each.arg not in OWNERS]
            function.decorator_list = []
            return _statements(plain, [function])
    return []


def _needed(statements: Sequence[ast.stmt], body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Those that define what `body` uses, at any remove, and those that are there for their effect."""
    bound = {each: _bound(each) for each in statements}
    kept = {each for each in statements if not bound[each] or "*" in bound[each]}
    new = [*body, *kept]
    while new:
        used = {node.id for each in new for node in ast.walk(each) if isinstance(node, ast.Name)}
        new = [each for each in statements if each not in kept and bound[each] & used]
        kept.update(new)
    return [each for each in statements if each in kept]


def _bound(node: ast.AST) -> set[str]:
    if isinstance(node, Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _is_for_the_runner(statement: ast.stmt) -> bool:
    if isinstance(statement, Function):
        return statement.name.startswith("test") or bool(_fixture_name(statement))
    if isinstance(statement, ast.ClassDef):
        return False
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or bool(re.search(r"\b__file__\b|^if __name__ ==", ast.unparse(statement)))


def _statements(plain: Plain, statements: list[ast.stmt]) -> list[ast.stmt]:
    module = ast.Module(statements, [])
    plain.visit(module)
    return module.body


def _passes_a_mock(decorator: ast.expr) -> bool:
    if not isinstance(decorator, ast.Call) or any(each.arg == "new" for each in decorator.keywords):
        return False
    called = f".{ast.unparse(decorator.func)}"
    return called.endswith({1: ".patch", 2: ".patch.object"}.get(len(decorator.args), "\0"))


def _fixture_name(function: Function) -> str:
    found = re.search(r"(?m)^(?:\w+\.)?fixture\b(?:.*\bname='(\w+)')?", _decorators(function))
    return (found[1] or function.name) if found else ""


def _decorators(function: Function) -> str:
    return "\n".join(map(ast.unparse, function.decorator_list))


def _arguments(function: Function) -> list[str]:
    required = function.args.args[: len(function.args.args) - len(function.args.defaults)]
    return [each.arg for each in required if each.arg not in OWNERS]


def _code(function: Function) -> list[ast.stmt]:
    return deepcopy(function.body[ast.get_docstring(function) is not None :])
