"""Bugs in our own small functions, each with the calls that show it. Both starter task sets are made of these."""

import ast
import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from appliance.tasks.starter.examples import Arguments, compiled, draw_arguments, result_of
from appliance.tasks.starter.injector import Bug, bugs
from appliance.tasks.starter.source import Source

LONGEST_SHOWN = 60
# Processor time, unlike the clock, is not used up by a busy machine. Plain scripts start far sooner than pytest.
RUN = "ulimit -t 1 -v 262144; python -S"
_BUGS_PER_FUNCTION = {"train": 4, "validation": 2, "test": 2}
_KINDS = ("operator", "variable", "off_by_one", "constant")
"""Those that a very small model can see."""
_HIDDEN_CASES, _VISIBLE_CASES = 24, 3

# The solution runs in a child that can only hand back plain values, so printing PASSED or exiting earns nothing.
_HIDDEN = """import marshal, os

CASES = {cases!r}

reader, writer = os.pipe()
if not os.fork():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    for call, _ in CASES:
        try:
            from {module} import {name}

            answer = marshal.dumps(eval(call))
        except Exception as error:
            answer = marshal.dumps(repr(error))
        os.write(writer, answer)
    os._exit(0)

os.close(writer)
with open(reader, "rb") as answers:
    for number, (call, expected) in enumerate(CASES):
        try:
            result = marshal.load(answers)
        except (EOFError, ValueError):
            result = "no answer"
        if result == expected:
            print(f"PASSED test_hidden.py::case_{{number}}")
        else:
            print(f"FAILED test_hidden.py::case_{{number}} - {{call}} gave {{repr(result)[:80]}}, not {{expected!r}}")
"""


@dataclass(frozen=True)
class Function:
    name: str
    family: str
    split: str
    parameters: tuple[str, ...]
    source: str


@dataclass(frozen=True)
class Case:
    arguments: Arguments
    call: str
    expected: object


@dataclass(frozen=True)
class Puzzle:
    """One bug in one function."""

    id: str
    function: Function
    bug: Bug
    problem: str
    visible: list[Case]
    hidden: list[Case]
    failing: list[Case]

    def row(self, path: str, buggy_file: str, right_file: str) -> dict[str, object]:
        """Its row of a task file, if the function lies in the file `path` of `repos/ID`."""
        module = path.removesuffix(".py").replace("/", ".")
        script = _HIDDEN.format(module=module, name=self.function.name, cases=listed(self.hidden))
        fails = {f"test_hidden.py::case_{number}": case in self.failing for number, case in enumerate(self.hidden)}
        return {
            "instance_id": self.id,
            "split": self.function.split,
            "family": self.function.family,
            "bug": self.bug.kind,
            "repo_path": f"repos/{self.id}",
            "function": f"{path}::{self.function.name}",
            "problem_statement": self.problem,
            "test_command": f"{RUN} test_hidden.py",
            "patch": _diff(buggy_file, right_file, f"a/{path}", f"b/{path}"),
            "test_patch": _diff("", script, "/dev/null", "b/test_hidden.py"),
            "FAIL_TO_PASS": [test for test, failing in fails.items() if failing],
            "PASS_TO_PASS": [test for test, failing in fails.items() if not failing],
        }


def functions_in(folder: Path) -> Iterator[Function]:
    """The folder has one subfolder for each split, and in it one file for each family."""
    for path in sorted(folder.glob("*/*.py")):
        text = path.read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            assert isinstance(node, ast.FunctionDef)
            parameters = tuple(each.arg for each in node.args.args)
            source = f"{ast.get_source_segment(text, node)}\n"
            yield Function(node.name, path.stem, path.parent.name, parameters, source)


def listed(cases: list[Case]) -> list[tuple[str, object]]:
    """As a test script holds them."""
    return [(case.call, case.expected) for case in cases]


def puzzles(function: Function) -> Iterator[Puzzle]:
    random = Random(function.name)
    cases = _cases(function, random)
    source = Source(function.source)
    candidates = bugs(source, source.functions[function.name], _KINDS)
    random.shuffle(candidates)
    made = 0
    for bug in candidates:
        broken = compiled(bug.source, function.name)
        results = {case.call: result_of(broken, case.arguments) for case in cases}
        failing = [case for case in cases if results[case.call] != case.expected]
        # A bug must give wrong answers, rather than crash, and to enough calls for both kinds of test.
        wrong = [case for case in failing if not isinstance(results[case.call], Exception)]
        wrong = [case for case in wrong if len(repr(results[case.call])) <= LONGEST_SHOWN]
        if not wrong or any(isinstance(each, TimeoutError) for each in results.values()):
            continue
        shown = min(wrong[:4], key=lambda case: len(f"{case.call}{results[case.call]!r}"))
        visible = [shown, *[case for case in cases if case is not shown][1 - _VISIBLE_CASES :]]
        hidden = [case for case in failing if case not in visible][: _HIDDEN_CASES // 2]
        if len(hidden) < 2:
            continue
        hidden += _varied([case for case in cases if case not in visible + hidden])[: _HIDDEN_CASES - len(hidden)]
        problem = f"{shown.call} returns {results[shown.call]!r}, but should return {shown.expected!r}."
        made += 1
        yield Puzzle(f"{function.name}-{made}", function, bug, problem, visible, hidden, failing)
        if made == _BUGS_PER_FUNCTION[function.split]:
            return


def _cases(function: Function, random: Random) -> list[Case]:
    right, cases = compiled(function.source, function.name), {}
    for _ in range(200):
        arguments = draw_arguments(function.parameters, random)
        call = f"{function.name}({', '.join(map(repr, arguments))})"
        if not isinstance(expected := result_of(right, arguments), Exception):
            cases[call] = Case(arguments, call, expected)
    return _varied(list(cases.values()))[:60]


def _varied(cases: list[Case]) -> list[Case]:
    """Rare answers first, so that always saying False does not pass."""
    seen: dict[str, int] = {}
    ranks = {}
    for case in cases:
        ranks[case.call] = seen[repr(case.expected)] = seen.get(repr(case.expected), 0) + 1
    return sorted(cases, key=lambda case: ranks[case.call])


def _diff(old: str, new: str, old_name: str, new_name: str) -> str:
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), old_name, new_name))
