"""Puts one small bug into a function. Every other character of the file stays as it was."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from appliance.tasks.starter.mutations import MUTATIONS
from appliance.tasks.starter.source import Function, Source


@dataclass(frozen=True)
class Bug:
    kind: str
    line: int
    """A test that never runs this line cannot see the bug."""
    start: int
    end: int
    new: str
    file: Source = field(repr=False)

    @property
    def source(self) -> str:
        return self.file.replaced(self.start, self.end, self.new)


def bugs(file: Source, function: Function, kinds: Collection[str] = tuple(MUTATIONS)) -> list[Bug]:
    """Each way to break `function`. Some may change nothing that a test could see, and a few may not parse."""
    found: dict[tuple[int, int, str], Bug] = {}
    for node in _nodes(file, function):
        for kind in kinds:
            for start, end, new in MUTATIONS[kind](node, file, function):
                if new != file.between(start, end):
                    line = file.data.count(b"\n", 0, start) + 1
                    found.setdefault((start, end, new), Bug(kind, line, start, end, new, file))
    return list(found.values())


def _nodes(file: Source, function: Function) -> Iterator[ast.AST]:
    """Without annotations, which do not run. In an f-string, Python 3.11 may give wrong places, so only names count."""
    skipped: set[ast.AST] = set()
    for node in ast.walk(function):
        for part in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            skipped.update(ast.walk(part) if part else ())
        for each in ast.walk(node) if isinstance(node, ast.JoinedStr) else ():
            if not (isinstance(each, ast.Name) and file.data[file.start(each) : file.end(each)] == each.id.encode()):
                skipped.add(each)
    yield function
    yield from (node for statement in function.body for node in ast.walk(statement) if node not in skipped)
