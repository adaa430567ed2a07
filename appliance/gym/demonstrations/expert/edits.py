"""From a file before and after its gold patch to the replacements that an agent would make."""

import ast
import difflib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

_SHORT_FUNCTION = 240
"""A function of up to so many characters is written anew, and not patched. So is such a body after a long docstring.

A small model finds a wrong token more easily while it writes the code out than by choosing its line first.
"""
_NEAR_LINES = 2
_SLIPS = {"+": "-", "-": "+", "*": "+", "/": "*", "//": "/", "%": "//", "<": ">", ">": "<", "<=": ">", ">=": "<"}
_SLIPS |= {"==": "!=", "!=": "==", "and": "or", "or": "and", "True": "False", "False": "True", "min": "max"}
_TOKEN = re.compile(r"\w+|[<>=!]=|//|\*\*|\S")

_Defining = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Definition:
    """A function or a class. Lines count from 1."""

    keyword: str
    name: str
    first_line: int
    last_line: int
    code_line: int
    """Where its body begins, after any docstring."""


@dataclass(frozen=True)
class Edit:
    """A replacement of whole lines, but for the indentation of the first. `old` occurs once in the file."""

    old: str
    new: str
    first_line: int
    last_line: int


def definitions(path: str, text: str) -> list[Definition]:
    """Those of a Python file, outer ones first. Any other file has none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(text if path.endswith(".py") else ""))
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [_definition(node) for node in nodes if isinstance(node, _Defining)]


def _definition(node: _Defining) -> Definition:
    keyword = "class" if isinstance(node, ast.ClassDef) else "def"
    code = node.body[ast.get_docstring(node) is not None :] or node.body
    return Definition(keyword, node.name, node.lineno, node.end_lineno or 0, code[0].lineno)


def enclosing(found: list[Definition], first_line: int, last_line: int) -> list[Definition]:
    """The definitions around these lines, the innermost first."""
    return [each for each in reversed(found) if each.first_line <= first_line and last_line <= each.last_line]


def next_edit(path: str, current: str, wanted: str, whole_functions: bool = True) -> Edit:
    """The first replacement on the way from `current`, which is not empty, to `wanted`, which differs from it."""
    old_lines, new_lines = _lines(current), _lines(wanted)
    start, end, replacement = _first_hunk(old_lines, new_lines)
    first, last = start, end
    around = enclosing(definitions(path, current), min(start + 1, end), end) if whole_functions else []
    if around and around[0].keyword == "def":
        function = around[0]
        for top in (function.first_line - 1, function.code_line - 1):
            if top <= start and len("".join(old_lines[top : function.last_line])) <= _SHORT_FUNCTION:
                first, last = top, function.last_line
                break
    while True:
        old = "".join(old_lines[first:last])
        new = "".join([*old_lines[first:start], *replacement, *old_lines[end:last]])
        whole_file = (first, last) == (0, len(old_lines))
        if whole_file or (old.strip() and new.strip()):
            old, new = _trimmed(old, new) if old.strip() else (old, new)
            if whole_file or current.find(old) == current.rfind(old):
                return Edit(old, new, first + 1, last)
        if first and (start - first <= last - end or last == len(old_lines)):
            first -= 1
        else:
            last += 1


def misquoted(edit: Edit, current: str) -> str | None:
    """`old` as a model misremembers it, so that it is not in the file. Most often that is the code as it should be."""
    respaced = re.sub(r" ([-+*/<>=%]+) ", r"\1", edit.old)
    return next((each for each in (edit.new, respaced, edit.old.replace("(", "( ", 1)) if each not in current), None)


def wrong_fix(edit: Edit, random: Random) -> str | None:
    """`new` with one slip in a line that the edit changes."""
    kept = set(edit.old.split("\n"))
    slips = [each for each in _slips(edit.new, kept) if each != edit.old]
    return random.choice(slips) if slips else None


def _slips(text: str, kept_lines: set[str]) -> Iterator[str]:
    offset = 0
    for line in text.split("\n"):
        for token in () if line in kept_lines else _TOKEN.finditer(line):
            is_number = token[0].isdecimal() and len(token[0]) < 10
            if other := str(int(token[0]) + 1) if is_number else _SLIPS.get(token[0]):
                yield text[: offset + token.start()] + other + text[offset + token.end() :]
        offset += len(line) + 1


def _lines(text: str) -> list[str]:
    """Split as grep splits them."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _first_hunk(old: list[str], new: list[str]) -> tuple[int, int, list[str]]:
    """The range of `old` that goes, and the lines that take its place. Changes close together make one hunk."""
    changes = [each for each in difflib.SequenceMatcher(None, old, new).get_opcodes() if each[0] != "equal"]
    _, start, end, new_start, new_end = changes[0]
    for _, next_start, next_end, _, next_new_end in changes[1:]:
        if next_start - end > _NEAR_LINES:
            break
        end, new_end = next_end, next_new_end
    return start, end, new[new_start:new_end]


def _trimmed(old: str, new: str) -> tuple[str, str]:
    """Without the white space that both begin with, and without a line break that both end in."""
    while old[:1].isspace() and old[0] == new[:1]:
        old, new = old[1:], new[1:]
    return (old[:-1], new[:-1]) if old.endswith("\n") and new.endswith("\n") else (old, new)
