"""A problem statement from an example: what was tried and what came of it, but not where or why."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.gym.build.candidates import Candidate
from appliance.utils.text import printable

_STATEMENT = "This should work, but it does not:\n\n```python\n{}\n```\n\nIt fails with `{}`.{}"
# Addresses and paths, which differ from run to run, or say where the code lies.
_NOISE = re.compile(r" (at 0x|id=')[0-9a-f]{6,}'?| from '/[^'\n]*'| ?\(/[^)\n]*\)|/tmp/[^\s'\"]*/")
_WIDTH = 200
_TELLING_LINE = 12
"""A shorter line of the fix, such as `return None`, may occur anywhere."""


@dataclass(frozen=True)
class Example:
    """A script that fails with the bug, and passes with the fix."""

    script: str
    error: str
    compared: list[str]
    """The two sides of the comparison that fails, if one does."""
    calls: list[str] | None
    """The fingerprints of its calls of the faulty functions. None if they cannot be told."""

    def fails_as_stated(self, output: str) -> bool:
        return _error_line(self) in _cleaned(output)


@dataclass(frozen=True)
class Secrets:
    """What would give a task away."""

    files: Sequence[str]
    lines: Sequence[str]
    functions: Sequence[str]

    def told_by(self, text: str, example: str) -> bool:
        """A function that the failing example calls is a part of the symptom."""
        hidden = [name for name in self.functions if not _names(example, name)]
        return any(each in text for each in (*self.files, *self.lines)) or any(_names(text, name) for name in hidden)


def secrets_of(candidate: Candidate) -> Secrets:
    buggy = {each.path: _lines(each.data) for each in candidate.setup}
    changed = [line for each in candidate.fix for line in _lines(each.data) ^ buggy[each.path]]
    return Secrets(
        [each.path.rpartition("/")[2] for each in candidate.fix],
        # A docstring's example, or a decorator, may well be in a test too.
        [
            line
            for line in changed
            if len(line) >= _TELLING_LINE and line[0] not in "@>" and not line.startswith("def ")
        ],
        candidate.function_names,
    )


def statement(example: Example, secrets: Secrets) -> str:
    """With as much of the error as gives nothing away. Empty if the script itself does."""
    error = _error_line(example)
    for said, detail in ((error, _comparison(example)), (error, ""), (error.partition(":")[0], "")):
        text = _STATEMENT.format(example.script, said, detail)
        if text.count("```") == 2 and not secrets.told_by(text, example.script):
            return text
    return ""


def _error_line(example: Example) -> str:
    return _cleaned(example.error).partition("\n")[0][:_WIDTH].rstrip()


def _comparison(example: Example) -> str:
    """A bare `assert` does not say what it saw. A side that the script spells out is not repeated."""
    sides = [_cleaned(each) for each in example.compared]
    if len(sides) != 2 or any(len(each) > _WIDTH or "\n" in each for each in sides):
        return ""
    match [each for each in ast.walk(ast.parse(example.script).body[-1]) if isinstance(each, ast.Assert)]:
        case [ast.Assert(test=ast.Compare(left=left, comparators=[right]))]:
            if ast.unparse(right) == sides[1]:
                return f" The left side is `{sides[0]}`."
            if ast.unparse(left) == sides[0]:
                return f" The right side is `{sides[1]}`."
    return f" The left side is `{sides[0]}`, and the right side is `{sides[1]}`."


def _cleaned(text: str) -> str:
    return _NOISE.sub("", printable(text, len(text)))


def _lines(data: bytes) -> set[str]:
    return {line.strip() for line in data.decode(errors="replace").splitlines()}


def _names(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", text))
