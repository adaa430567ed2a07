"""Turns a file before and after its gold patch into the replacements that an agent would make, and into near misses."""

import ast
import difflib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from appliance.tasks.starter.source import body_without_docstring

_SHORT_FUNCTION_CHARACTERS = 240
"""A function of up to so many characters is written anew, and not patched. So is such a body after a long docstring.

A small model finds a wrong token more easily while it writes the code out than by choosing its line first.
"""
_MAX_LINES_BETWEEN_CHANGES = 2
_WRONG_TOKENS = {
    "+": "-",
    "-": "+",
    "*": "+",
    "/": "*",
    "//": "/",
    "%": "//",
    "<": ">",
    ">": "<",
    "<=": ">",
    ">=": "<",
    "==": "!=",
    "!=": "==",
    "and": "or",
    "or": "and",
    "True": "False",
    "False": "True",
    "min": "max",
}
_TOKEN = re.compile(r"\w+|[<>=!]=|//|\*\*|\S")

_DefinitionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Definition:
    """The place of a function or a class in its file. Lines count from 1."""

    keyword: str
    name: str
    first_line: int
    last_line: int
    code_line: int
    """Where its body begins, after any docstring."""


@dataclass(frozen=True)
class TextEdit:
    """A replacement of whole lines, but for the indentation of the first. `old` occurs once in the file."""

    old: str
    new: str
    first_line: int
    last_line: int

    def apply_to(self, text: str) -> str:
        return text.replace(self.old, self.new)


def find_definitions(path: str, text: str) -> list[Definition]:
    """List the functions and classes of a Python file, outer ones first. Any other file has none."""
    if not path.endswith(".py"):
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [_definition_of(node) for node in ast.walk(tree) if isinstance(node, _DefinitionNode)]


def _definition_of(node: _DefinitionNode) -> Definition:
    code = body_without_docstring(node) or node.body
    return Definition(
        keyword="class" if isinstance(node, ast.ClassDef) else "def",
        name=node.name,
        first_line=node.lineno,
        last_line=node.end_lineno or 0,
        code_line=code[0].lineno,
    )


def enclosing_definitions(definitions: list[Definition], first_line: int, last_line: int) -> list[Definition]:
    """List the definitions around these lines, the innermost first."""
    return [
        definition
        for definition in reversed(definitions)
        if definition.first_line <= first_line and last_line <= definition.last_line
    ]


def next_edit(path: str, current: str, wanted: str, whole_functions: bool = True) -> TextEdit:
    """Return the first replacement that leads from `current`, which is not empty, to `wanted`, which differs."""
    lines = _split_lines(current)
    hunk_start, hunk_end, replacement = _first_hunk(lines, _split_lines(wanted))
    start = hunk_start
    end = hunk_end
    if whole_functions:
        start, end = _widen_to_short_function(find_definitions(path, current), lines, hunk_start, hunk_end)
    # Lines of context are added on both sides in turn, until neither text is blank and the old one is unique.
    while True:
        old = "".join(lines[start:end])
        new = "".join(lines[start:hunk_start] + replacement + lines[hunk_end:end])
        is_whole_file = start == 0 and end == len(lines)
        if is_whole_file or (old.strip() and new.strip()):
            if old.strip():
                old, new = _trim_shared_space(old, new)
            if is_whole_file or current.find(old) == current.rfind(old):
                return TextEdit(old, new, first_line=start + 1, last_line=end)
        if start > 0 and (hunk_start - start <= end - hunk_end or end == len(lines)):
            start -= 1
        else:
            end += 1


def misquote(edit: TextEdit, current: str) -> str | None:
    """Return `edit.old` as a model misremembers it, so that it is not in the file. Most often that is the new code."""
    without_spaces = re.sub(r" ([-+*/<>=%]+) ", r"\1", edit.old)
    with_extra_space = edit.old.replace("(", "( ", 1)
    return next((text for text in (edit.new, without_spaces, with_extra_space) if text not in current), None)


def wrong_fix(edit: TextEdit, random: Random) -> str | None:
    """Return `edit.new` with one wrong token in a line that the edit changes, or None if no token lends itself."""
    unchanged_lines = set(edit.old.split("\n"))
    variants = [text for text in _wrong_variants(edit.new, unchanged_lines) if text != edit.old]
    return random.choice(variants) if variants else None


def _wrong_variants(text: str, unchanged_lines: set[str]) -> Iterator[str]:
    offset = 0
    for line in text.split("\n"):
        if line not in unchanged_lines:
            for token in _TOKEN.finditer(line):
                if wrong := _wrong_token(token[0]):
                    yield text[: offset + token.start()] + wrong + text[offset + token.end() :]
        offset += len(line) + 1


def _wrong_token(token: str) -> str | None:
    if token.isdecimal() and len(token) < 10:
        return str(int(token) + 1)
    return _WRONG_TOKENS.get(token)


def _split_lines(text: str) -> list[str]:
    """Split a text into lines as grep does, only at line feeds."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _first_hunk(old: list[str], new: list[str]) -> tuple[int, int, list[str]]:
    """Return the range of `old` that goes, and the lines that take its place. Changes close together make one hunk."""
    changes = [opcode for opcode in difflib.SequenceMatcher(None, old, new).get_opcodes() if opcode[0] != "equal"]
    _, start, end, new_start, new_end = changes[0]
    for _, next_start, next_end, _, next_new_end in changes[1:]:
        if next_start - end > _MAX_LINES_BETWEEN_CHANGES:
            break
        end = next_end
        new_end = next_new_end
    return start, end, new[new_start:new_end]


def _widen_to_short_function(definitions: list[Definition], lines: list[str], start: int, end: int) -> tuple[int, int]:
    """Widen a range of `lines` to the function around it, or else to its body, if that is short."""
    enclosing = enclosing_definitions(definitions, min(start + 1, end), end)
    if enclosing and enclosing[0].keyword == "def":
        function = enclosing[0]
        for top in (function.first_line - 1, function.code_line - 1):
            if top <= start and len("".join(lines[top : function.last_line])) <= _SHORT_FUNCTION_CHARACTERS:
                return top, function.last_line
    return start, end


def _trim_shared_space(old: str, new: str) -> tuple[str, str]:
    """Return both texts without the white space that both begin with, and without a line break that both end in."""
    while old[:1].isspace() and old[0] == new[:1]:
        old = old[1:]
        new = new[1:]
    if old.endswith("\n") and new.endswith("\n"):
        return old[:-1], new[:-1]
    return old, new
