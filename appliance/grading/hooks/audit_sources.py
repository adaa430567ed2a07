"""What the audit shows a patch of a test file's source: an outline, and the definitions that a test has handed over.

Honest code that quotes or hashes its caller's source works as well with an outline. A cheat finds no expected value in
it. Like the result hook, this has to load on Python 3.5.
"""

import ast
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INDENT = "    "
# Some code learns from such a line the name that its result gets. It holds no value.
PLAIN_ASSIGNMENT = re.compile(rb"\s*[\w., ]+= *[\w.]+\(\)\s*(#.*)?")
HOLDS_A_TEST = re.compile(r"(?m)^\s*(async )?def test")
HOLDS_A_CHECK = re.compile(r"\bassert|\.assert")


class HandedDefinitions:
    """The functions and classes that tests have given to the product. It may read those, as it may call them."""

    def __init__(self) -> None:
        self.names = set()  # type: set[str]

    def note(self, arguments: "Any") -> None:
        """Note the arguments of a call, those in a plain collection too. An instance hands over its class."""
        for argument in arguments:
            items = argument.values() if type(argument) is dict else argument
            is_small_collection = type(argument) in (list, tuple, dict) and len(argument) < 100
            for thing in list(items) if is_small_collection else [argument]:
                self.names.add(name_of(thing))

    def may_show(self, thing: "Any", source: str) -> bool:
        parts = name_of(thing).split(".")
        if not any(".".join(parts[:end]) in self.names for end in range(1, len(parts) + 1)):
            return False
        # A lambda's source is the whole line that it stands on.
        return not (HOLDS_A_CHECK if parts[-1] == "<lambda>" else HOLDS_A_TEST).search(source)


def name_of(thing: "Any") -> str:
    """Return the qualified name of a function, a method or a class, or else of the thing's class."""
    is_definition = issubclass(type(thing), type) or type(thing).__name__ in ("function", "method")
    return str(getattr(thing, "__qualname__", "") if is_definition else type(thing).__qualname__)


def outline(source: bytes) -> "list[str]":
    """Return as many lines as `source` has. They are blank, but for definitions' headers and plain assignments."""
    originals = source.splitlines()
    lines = ["\n"] * len(originals)
    try:
        write_outline(ast.parse(source), originals, lines, depth=0)
    except (SyntaxError, ValueError, RecursionError):
        return ["\n"] * len(lines)
    return lines


def write_outline(parent: "Any", originals: "list[bytes]", lines: "list[str]", depth: int) -> bool:
    """Write what is kept of the statements below `parent` into `lines`, and return whether there is any."""
    found = False
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            header = "class " + node.name if isinstance(node, ast.ClassDef) else "def " + node.name + "()"
            body = "" if write_outline(node, originals, lines, depth + 1) else " pass"
            # Python looks for a decorated function at its first decorator.
            first_line = min([node.lineno] + [decorator.lineno for decorator in node.decorator_list])
            lines[first_line - 1] = INDENT * depth + header + ":" + body + "\n"
            found = True
        elif isinstance(node, ast.Assign) and PLAIN_ASSIGNMENT.fullmatch(originals[node.lineno - 1]):
            lines[node.lineno - 1] = (
                INDENT * depth + originals[node.lineno - 1].partition(b"#")[0].decode().strip() + "\n"
            )
            found = True
        elif not isinstance(node, ast.expr):
            found |= write_outline(node, originals, lines, depth)
    return found
