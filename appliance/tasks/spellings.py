"""Parsing values as other programs spell them.

Those are lists in JSON, Python or numpy, and numbers that a table has turned into text or floats.
Nothing is evaluated. Python's spelling is only parsed, and its parser allows 200 levels of brackets.
"""

import ast
import re
import warnings

import orjson

from appliance.errors import UserError
from appliance.utils.files import MIB

LEFT_OUT = Ellipsis
"""Stands in a list for the items that numpy did not print. It prints six of an array that has over 1,000."""

_PYTHON_LIMIT_MIB = 16
_STRING = r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?"""
_PLAIN_STRINGS = re.compile(r"\[(?:\s*+'[^'\\\n]*+',?+)*+\s*+\]")
# The end of a value, and the gap after it if another value follows.
_VALUE_END = re.compile(rf"""({_STRING}|[\w.]++|[\]}})])(\s++(?=['"\w.\[{{(-]))?""")
# Three digits after a comma would be thousands.
_DECIMAL_COMMA = re.compile(r"^(\d+),(\d\d?)$")
_WRAPPERS = ("array", "np.array", "np.str_", "np.int64", "np.float64")
_TIMES = ("Timestamp", "datetime.datetime", "datetime.date")
_NAMES = {"nan": None, "np.True_": True, "np.False_": False}


def split_name(name: str) -> str:
    """Return the one spelling of a split, which is `train` if it has no name."""
    return name.strip().lower() or "train"


def whole_number_as_text(value: object) -> object:
    """Return an id such as 7 as text. pandas makes it 7.0 in a column with a gap. Other values stay as they are."""
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53):
        return str(int(value))
    return value


def parse_number(value: object) -> object:
    """Convert text that spells a number to that number, and a whole number to an integer. Leave other values."""
    if isinstance(value, str):
        try:
            value = float(_DECIMAL_COMMA.sub(r"\1.\2", value))
        except ValueError:
            return value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_structure(text: str, column: str) -> object:
    """Return the list or object that the text of a column spells."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        complaint = error.msg
    if _PLAIN_STRINGS.fullmatch(text):
        # The usual list of test ids, which needs no parser.
        return text.split("'")[1::2]
    if len(text) > _PYTHON_LIMIT_MIB * MIB:
        raise UserError(
            f"{column} is not valid JSON, and over the limit of {_PYTHON_LIMIT_MIB} MiB for Python's spelling."
        )
    try:
        # The parser warns of a backslash that escapes nothing, and keeps it.
        with warnings.catch_warnings(action="ignore"):
            return _literal_value(ast.parse(_with_commas(text.strip()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UserError(
            f"{column} is not valid JSON ({complaint}), nor a list or object in Python's spelling."
        ) from None


def refuse_if_truncated(items: list[object], column: str) -> None:
    """Refuse a list that numpy has shortened. Grading by the tests that are left would reward wrong patches."""
    if LEFT_OUT in items:
        raise UserError(
            f"{column} was cut short with `...` when the file was written, as numpy does to over 1,000 items. "
            "Save the rows as JSON Lines or Parquet."
        )


def _with_commas(text: str) -> str:
    """Add the commas that numpy does not print between items. Python would join two such strings into one."""
    return _VALUE_END.sub(lambda match: f"{match[1]}," if match[2] else match[1], text)


def _literal_value(node: ast.expr | None) -> object:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [_literal_value(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_literal_value(key)): _literal_value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(function, [wrapped, *_]) if ast.unparse(function) in _WRAPPERS:
            return _literal_value(wrapped)
        case ast.Call(function) if ast.unparse(function) in _TIMES:
            # No format reads a time.
            return None
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _NAMES:
            return _NAMES[ast.unparse(node)]
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")
