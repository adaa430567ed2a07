"""Recognising an edit that only adds definitions to a module, and so changes nothing for the module's users."""

import ast
import builtins
import re
import sys


def only_adds_definitions(old: bytes, new: bytes, users: bytes) -> bool:
    """Return whether `new` is `old` with harmless definitions added.

    `users` is the code that imports the module. A new name must hide none of its names, nor of the module's.
    """
    try:
        before = ast.parse(old).body
        after = ast.parse(new).body
    except (SyntaxError, ValueError, RecursionError):
        return False
    kept = list(map(ast.dump, before))
    added = [statement for statement in after if ast.dump(statement) not in kept]
    if [ast.dump(statement) for statement in after if statement not in added] != kept:
        return False
    used = {"*", *vars(builtins), *re.findall(r"\w+", (old + b"\n" + users).decode(errors="replace"))}
    return all(names and used.isdisjoint(names) for names in map(_defined_names, added))


def _defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that a statement defines, or none if it may run some of the patch's code as well."""
    match statement:
        case ast.FunctionDef(name, arguments, decorator_list=[], returns=returns) if _is_inert(arguments, returns):
            return [name]
        case ast.Assign([ast.Name(name)], value) if _is_inert(value):
            return [name]
        case ast.Import(aliases) if all(_is_standard(alias.name) for alias in aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.ImportFrom(str(module), aliases, level=0) if _is_standard(module):
            return [alias.asname or alias.name for alias in aliases]
    return []


def _is_inert(*expressions: ast.AST | None) -> bool:
    """Return whether evaluating the expressions calls nothing and binds no name."""
    nodes = (node for expression in expressions if expression for node in ast.walk(expression))
    return not any(isinstance(node, ast.Call | ast.NamedExpr | ast.comprehension) for node in nodes)


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
