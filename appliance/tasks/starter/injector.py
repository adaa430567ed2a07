"""Puts one small bug into a function. Every other character of the file stays as it was."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from appliance.tasks.starter.mutations import MUTATIONS
from appliance.tasks.starter.source import FunctionNode, PythonSource


@dataclass(frozen=True)
class InjectedBug:
    """One replacement in a file that may break a function."""

    kind: str
    """The name of the mutation that made it."""
    line: int
    """The line on which the replacement begins. A test that never runs this line cannot see the bug."""
    start: int
    end: int
    new: str
    file: PythonSource = field(repr=False)

    @property
    def source(self) -> str:
        """The text of the whole file, with the bug."""
        return self.file.with_replacement(self.start, self.end, self.new)


def possible_bugs(
    file: PythonSource, function: FunctionNode, kinds: Collection[str] = tuple(MUTATIONS)
) -> list[InjectedBug]:
    """List each way to break `function`. Some may change nothing that a test could see, and a few may not parse."""
    bugs: dict[tuple[int, int, str], InjectedBug] = {}
    for node in _mutable_nodes(file, function):
        for kind in kinds:
            for start, end, new in MUTATIONS[kind](node, file, function):
                if new != file.between(start, end):
                    line = file.data.count(b"\n", 0, start) + 1
                    bug = InjectedBug(kind=kind, line=line, start=start, end=end, new=new, file=file)
                    bugs.setdefault((start, end, new), bug)
    return list(bugs.values())


def _mutable_nodes(file: PythonSource, function: FunctionNode) -> Iterator[ast.AST]:
    """Yield the function, and the nodes of its body that a mutation may change.

    Annotations are left out, since they do not run. In an f-string Python 3.11 may give wrong positions, so only the
    names that are where it says count.
    """
    skipped: set[ast.AST] = set()
    for node in ast.walk(function):
        for annotation in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            if annotation:
                skipped.update(ast.walk(annotation))
        if isinstance(node, ast.JoinedStr):
            skipped.update(part for part in ast.walk(node) if not _is_name_at_its_position(file, part))
    yield function
    for statement in function.body:
        yield from (node for node in ast.walk(statement) if node not in skipped)


def _is_name_at_its_position(file: PythonSource, node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and file.data[file.start(node) : file.end(node)] == node.id.encode()
