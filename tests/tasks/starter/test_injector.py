import ast
import statistics
import textwrap
from pathlib import Path

import pytest

from appliance.tasks.starter.injector import possible_bugs
from appliance.tasks.starter.mutations import MUTATIONS
from appliance.tasks.starter.source import PythonSource, parse_source

CASES = {
    "operator": ("return (a)  +  10", "return (a)  -  10"),
    "variable": ("return f'{a}!'", "return f'{b}!'"),
    "off_by_one": ("return a[1:]  # é", "return a[2:]  # é"),
    "constant": ("return True", "return False"),
    "negation": ("return a is None", "return a is not None"),
    "wrong_call": ("return 'é'.startswith(a)", "return 'é'.endswith(a)"),
    "loop_control": ("for x in a:\n        break", "for x in a:\n        continue"),
    "swapped_arguments": ("return g(a,\n             b.c)", "return g(b.c,\n             a)"),
    "swapped_operands": ("return a-b", "return b-a"),
    "swapped_branches": (
        "if a:\n        g()\n        h()\n    else:\n        return b",
        "if a:\n        return b\n    else:\n        g()\n        h()",
    ),
    "swapped_statements": ("g(a)\n    a += b", "a += b\n    g(a)"),
    "dropped_statement": ("a.sort()\n\n    return a", "return a"),
    "dropped_guard": ("if not a:\n        return 0\n    return b", "return b"),
    "dropped_condition": ("return [x for x in a if x]", "return [x for x in a]"),
    "dropped_argument": ("return sorted(a, key=b)", "return sorted(a)"),
    "dropped_call": ("return a.strip()", "return a"),
}


def sources(text, kinds=tuple(MUTATIONS)):
    source = PythonSource(text)
    return [bug.source for bug in possible_bugs(source, source.functions["f"], kinds)]


@pytest.mark.parametrize("kind", MUTATIONS)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_each_kind_changes_nothing_else(kind, mark, newline):
    before, after = (
        f'{mark}def f(a, b):\n    """Adds é 1 + 1."""\n    {body}\n\n\nx   = 1 + 2\n'.replace("\n", newline)
        for body in CASES[kind]
    )
    assert after in sources(before, [kind])


def test_annotations_docstrings_and_whole_calls_are_left_alone():
    assert sources('def f(a: x[1] = 2) -> y[1]:\n    """1 + 1"""\n    g(a)\n') == []


@pytest.mark.parametrize("module", [statistics, textwrap])
def test_on_real_code_a_bug_parses_and_stays_in_its_function(module):
    source = PythonSource(Path(module.__file__).read_text())
    broken = 0
    total = 0
    for function in source.functions.values():
        start, end = source.line_span(function)
        for bug in possible_bugs(source, function)[::5]:
            assert start <= bug.start <= bug.end <= end
            text = source.between(start, bug.start) + bug.new + source.between(bug.end, end)
            total += 1
            if not parse_source(f"if 1:\n{text}" if function.col_offset else text):
                broken += 1
    assert total > 100 and broken <= total / 50
    assert ast.dump(source.tree) == ast.dump(ast.parse(source.text))
