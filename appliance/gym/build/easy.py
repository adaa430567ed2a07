"""Easy tasks, which a very small model can learn from: one wrong token, in a short function that the example names."""

import ast
import re

from appliance.tasks.starter.source import Function, Source

KINDS = ("operator", "variable", "off_by_one", "constant", "negation", "wrong_call")
_LONGEST_CODE, _LONGEST_FUNCTION, _LONGEST_EXAMPLE = 240, 1200, 300
"""In characters. A function is read with its docstring, which has to fit on one page."""


def code_length(source: Source, function: Function) -> int:
    """The characters of its body, without the docstring."""
    body = function.body[ast.get_docstring(function) is not None :]
    return source.end(body[-1]) - source.start(body[0]) if body else 0


def is_short(source: Source, function: Function) -> bool:
    return code_length(source, function) <= _LONGEST_CODE and len(source.of(function)) <= _LONGEST_FUNCTION


def is_called_in(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\(", text))


def leads_to(example: str, name: str) -> bool:
    """Whether the example is short, and calls the function of this name."""
    return len(example) <= _LONGEST_EXAMPLE and is_called_in(example, name)


def is_easy(kind: str, example: str, source: Source, function: Function) -> bool:
    return kind in KINDS and leads_to(example, function.name) and is_short(source, function)
