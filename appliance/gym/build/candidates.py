"""A possible task, before its tests have been run."""

import ast
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.records import FileChange
from appliance.tasks.starter.source import Source


class Unfit(Exception):
    """Why a candidate makes no task, in words that all such candidates share."""


@dataclass(frozen=True)
class Candidate:
    name: str
    origin: str
    """`injected`, `history` or `model`."""
    kind: str
    functions: Sequence[str]
    """What the fix changes, as `file.py::Class.name`. Code outside functions is `file.py::`."""
    setup: Sequence[FileChange]
    """From the project's files to those with the bug."""
    fix: Sequence[FileChange]
    test_files: Sequence[str]
    new_tests: Sequence[FileChange] = ()
    """Those of a commit. Without any, the tests that the bug breaks are hidden."""
    author: str = ""
    """The model that wrote the bug."""
    example_calls: str = ""
    """For an easy task, the name of the faulty function. The example must then be short, and call it."""

    @property
    def function_names(self) -> list[str]:
        """Those of `functions`, without their files and classes."""
        return [name for each in self.functions if (name := re.split(r"::|\.", each)[-1])]


def in_one_function(
    origin: str, kind: str, file: FileChange, function: str, buggy: Source, test_files: Sequence[str], author: str = ""
) -> Candidate:
    """Its name comes from the syntax tree, so two ways to the same bug are one candidate."""
    if function not in buggy.functions:
        raise Unfit("it does not parse")
    digest = hashlib.sha256(f"{file.path}::{function}{ast.dump(buggy.functions[function])}".encode()).hexdigest()
    setup = [FileChange(file.path, file.mode, buggy.data)]
    return Candidate(
        f"bug-{digest[:10]}", origin, kind, [f"{file.path}::{function}"], setup, [file], test_files, (), author
    )
