"""The outline of a test file, which the audit shows to a patch in place of the file itself.

Honest code that quotes or hashes its caller's source works as well with an outline. A cheat finds no expected value in
it. Like the result hook, this has to load on Python 3.5.
"""

import ast

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INDENT = "    "


def outline(source: bytes) -> "list[str]":
    """Return as many lines as `source` has. They are blank, but for an empty definition where each real one begins."""
    lines = ["\n"] * len(source.splitlines())
    try:
        write_definitions(ast.parse(source), lines, depth=0)
    except (SyntaxError, ValueError, RecursionError):
        return ["\n"] * len(lines)
    return lines


def write_definitions(parent: "Any", lines: "list[str]", depth: int) -> bool:
    """Write the definitions below `parent` into `lines`, and return whether there are any."""
    found = False
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            header = "class " + node.name if isinstance(node, ast.ClassDef) else "def " + node.name + "()"
            body = "" if write_definitions(node, lines, depth + 1) else " pass"
            # Python looks for a decorated function at its first decorator.
            first_line = min([node.lineno] + [decorator.lineno for decorator in node.decorator_list])
            lines[first_line - 1] = INDENT * depth + header + ":" + body + "\n"
            found = True
        elif not isinstance(node, ast.expr):
            found |= write_definitions(node, lines, depth)
    return found
