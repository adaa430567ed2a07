"""Typed access to the columns of a public row. A bad one raises a `UserError` that names it."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from sys import intern

from appliance.errors import UserError
from appliance.tasks.rows import Row
from appliance.tasks.spellings import parse_structure, refuse_if_truncated, whole_number_as_text
from appliance.utils.text import one_line

# The makers' parsers took pytest's progress, such as [100%], for a test.
_PSEUDO_ID = re.compile(r"(?:\[\s*\d*%?\]?)?")
_CONTROL = re.compile(r"[\x00-\x1f]")
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]{0,500}", re.ASCII)
# The shell's `[` is followed by a space.
_LIST_AS_TEXT = re.compile(r"""\[(?:\s*\]|['"\n].*\])\s*""", re.DOTALL)
_MAY_BE_NUMBERS = ("instance_id", "label", "split")


class OtherLanguage(UserError):
    """The error for a row whose project is not in Python. Data sets hold thousands, so they are counted together."""

    def __init__(self, language: str = "") -> None:
        self.language = one_line(language).lower() or "unnamed"
        what = f"its language is {self.language}" if language else "it is not a Python task"
        super().__init__(f"{what}, and only Python is supported.")


class TestIdReader:
    """A reader of lists of test ids. Rows repeat thousands of them, so it keeps each id as one string."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        self._files: dict[str, str] = {}

    def files(self, tests: Sequence[str]) -> frozenset[str]:
        """Return the file of each pytest id, and "" for any other id."""
        try:
            return frozenset(_look_up_all(self._files, tests))
        except KeyError:
            for test in tests:
                self._files[test] = intern(test.partition("::")[0]) if "::" in test else ""
            return self.files(tests)

    def read_lists(self, row: Row) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return FAIL_TO_PASS and PASS_TO_PASS."""
        if not (fail_to_pass := self._read_list(row, "FAIL_TO_PASS")):
            raise UserError("FAIL_TO_PASS is empty, so doing nothing would be rewarded.")
        return fail_to_pass, self._read_list(row, "PASS_TO_PASS")

    def _read_list(self, row: Row, column: str) -> tuple[str, ...]:
        if row.get(column) is None:
            raise UserError(f"{column} is missing.")
        tests = parse_list(row[column], column)
        if isinstance(tests, list):
            with suppress(KeyError, TypeError):
                return _look_up_all(self._known, tests)
            if all(isinstance(test, str) for test in tests):
                new = {test for test in tests if test not in self._known}
                self._known.update((test, intern(test)) for test in new if not _PSEUDO_ID.fullmatch(test))
                return tuple(filter(None, map(self._known.get, tests)))
        raise UserError(f"{column} is not a list of test ids.")


def _look_up_all(known: dict[str, str], keys: Sequence[str]) -> tuple[str, ...]:
    """Return the value of each key. This is faster than a loop, and a data set may list tens of millions of tests."""
    return itemgetter(*keys)(known) if len(keys) > 1 else tuple(known[key] for key in keys)


def parse_list(value: object, column: str) -> object:
    """Return the list that a string spells, which is empty for a blank string. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    found = parse_structure(value, column) if value and not value.isspace() else []
    if isinstance(found, list) and "..." in value:
        refuse_if_truncated(found, column)
    return found


def text(row: Row, *columns: str) -> str:
    """Return the first of the columns that is not empty."""
    for column in columns:
        value = row.get(column)
        if value is not None and not isinstance(value, str):
            if column in _MAY_BE_NUMBERS:
                value = whole_number_as_text(value)
            if not isinstance(value, str):
                raise UserError(f"{column} is not text.")
        if value:
            return value
    return ""


def required_text(row: Row, column: str) -> str:
    if not (value := text(row, column)) or value.isspace():
        raise UserError(f"{column} is missing or empty.")
    return value


def nested_object(row: Row, *path: str) -> Row:
    """Return the object at a path of columns, any of which may be spelt in a string. It is empty if there is none."""
    for column in path:
        found = row.get(column) or {}
        if isinstance(found, str):
            found = parse_structure(found, column)
        if not isinstance(found, dict):
            raise UserError(f"{column} is not an object.")
        row = found
    return row


def command_list(row: Row, column: str) -> list[str]:
    """Return the shell commands in a column, which holds one string or a list."""
    value = row.get(column) or []
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
        value = parse_list(value, column)
    commands: list[object] = value if isinstance(value, list) else [value]
    if not all(command is None or isinstance(command, str) for command in commands):
        raise UserError(f"{column} is neither text nor a list of commands.")
    return [command for command in commands if isinstance(command, str) and command.strip()]


def check_id(task_id: str) -> str:
    if len(task_id) > 300 or _CONTROL.search(task_id):
        raise UserError("the id has control characters, or more than 300 characters.")
    return task_id


def check_image(image: str) -> str:
    if not _IMAGE.fullmatch(image):
        raise UserError(f"{one_line(image)!r} is not the name of an image." if image else "it names no image.")
    return image


def check_workdir(workdir: str) -> str:
    """Return the normalised path of a repository in its image."""
    if workdir and (not workdir.startswith("/") or _CONTROL.search(workdir)):
        raise UserError(f"workdir {one_line(workdir)!r} is not an absolute path.", "Give the path inside the image.")
    return workdir and posixpath.normpath(workdir)


def check_commands(commands: Iterable[str]) -> None:
    if any("\0" in command for command in commands):
        raise UserError("a command holds a NUL character.")
