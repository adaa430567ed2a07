"""Takes the tests that a bug breaks out of their files, so that the agent finds a suite that misses the bug."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from appliance.tasks.starter.source import Function, Source, definitions

_AFTER_AN_EXAMPLE = re.compile(rb"""\s*($|>>>|```|~~~|"{3}|'{3})""")
_ENDS_A_PARAGRAPH = re.compile(rb"""\s*("{3}|'{3})?\s*$""")
_CLOSING_QUOTES = re.compile(rb"""("{3}|'{3})\s*$""")


def by_file(tests: Iterable[str], test_files: Sequence[str]) -> dict[str, set[str]]:
    """The names of the tests' functions, as `name` or `Class.name`."""
    found = defaultdict(set)
    for test in tests:
        file, separator, name = test.partition("[")[0].partition("::")
        if separator:
            found[file].add(name.replace("::", "."))
            continue
        # unittest names a module, from wherever its search began.
        *module, owner, name = ["", "", *test.split(".")]
        ending = f"/{'/'.join(filter(None, module))}.py"
        for file in (each for each in test_files if f"/{each}".endswith(ending)):
            found[file].add(f"{owner}.{name}")
    return found


def functions_named(source: Source, names: Iterable[str]) -> list[Function]:
    """A test that its class inherits is looked for in the file's other classes."""
    wanted = {name for name in names if name in source.functions}
    inherited = {name.rpartition(".")[2] for name in names if "." in name and name not in wanted}
    every = definitions(source.tree)
    return [each for name, each in every if name in wanted or ("." in name and each.name in inherited)]


def without(source: Source, functions: Sequence[Function]) -> bytes:
    data, gone, edits = source.data, set(functions), []
    for node in ast.walk(source.tree):
        for block in (each for name in ("body", "orelse") if isinstance(each := getattr(node, name, None), list)):
            for statement in gone.intersection(block):
                start, end = source.lines(statement)
                emptied = statement is block[0] and gone.issuperset(block) and node is not source.tree
                edits.append((start, end, statement.col_offset if emptied else None))
    for start, end, margin in sorted(edits, reverse=True):
        newline = b"\r\n" if data[:end].endswith(b"\r\n") else b"\n"
        if margin is None:
            # The blank lines before it go too.
            start = min(start, data.find(b"\n", len(data[:start].rstrip())) + 1)
        data = data[:start] + (b"" if margin is None else data[start : start + margin] + b"pass" + newline) + data[end:]
    return data


def without_doctests(data: bytes, first_lines: Iterable[int], in_docstrings: bool) -> bytes:
    """A file without the examples that begin on these lines. A docstring keeps its quotes."""
    lines = data.split(b"\n")
    for start in sorted((number - 1 for number in first_lines), reverse=True):
        end = start + 1
        while end < len(lines) and not _AFTER_AN_EXAMPLE.match(lines[end]):
            if in_docstrings and _closes(lines[end - 1]):
                break
            end += 1
        kept = lines[start].partition(b">>>")[0]
        if in_docstrings:
            kept += _closes(lines[end - 1])
        lines[start:end] = [kept] if kept.strip() else []
        # A gap in the text would show where the bug was noticed.
        if 0 < start < len(lines) and not lines[start - 1].strip() and _ENDS_A_PARAGRAPH.match(lines[start]):
            del lines[start - 1]
    return b"\n".join(lines)


def _closes(line: bytes) -> bytes:
    """The quotes that end a docstring on this line, or nothing."""
    found = _CLOSING_QUOTES.search(line)
    return found[0] if found and line.rpartition(b">>>")[2].count(found[1]) % 2 else b""
