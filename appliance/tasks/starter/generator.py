"""Makes tasks from our own small functions: a bug, and the calls that show it. Both starter task sets use these."""

import ast
import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from appliance.tasks.starter.calls import Arguments, call_with_line_limit, compile_function, draw_arguments
from appliance.tasks.starter.injector import InjectedBug, possible_bugs
from appliance.tasks.starter.source import PythonSource

MAX_RESULT_CHARACTERS = 60
"""The length of the longest wrong result that a statement or a visible test shows."""
# Processor time, unlike the clock, is not used up by a busy machine. Plain scripts start far sooner than pytest.
LIMITED_PYTHON = "ulimit -t 1 -v 262144; python -S"
_BUGS_PER_FUNCTION = {"train": 4, "validation": 2, "test": 2}
_BUG_KINDS = ("operator", "variable", "off_by_one", "constant")
"""The kinds of bug that a very small model can see."""
_ARGUMENT_DRAWS = 200
_MAX_CASES = 60
_HIDDEN_CASES = 24
_VISIBLE_CASES = 3

# The solution runs in a child that can only hand back plain values, so printing PASSED or exiting earns nothing.
_HIDDEN_TEST = """import marshal, os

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
class StarterFunction:
    """One of the correct functions under `recipes/starter*/`."""

    name: str
    family: str
    split: str
    parameters: tuple[str, ...]
    source: str


@dataclass(frozen=True)
class CallCase:
    """A test case: one call of a function, and what the correct function returns."""

    arguments: Arguments
    call: str
    expected: object


@dataclass(frozen=True)
class StarterTask:
    """One bug in one function, with its problem statement and its test cases."""

    id: str
    function: StarterFunction
    bug: InjectedBug
    problem: str
    visible: list[CallCase]
    hidden: list[CallCase]
    failing: list[CallCase]

    def row(self, path: str, buggy_file: str, fixed_file: str) -> dict[str, object]:
        """Return its row of a task file, for a repository `repos/ID` that has the function in the file `path`."""
        module = path.removesuffix(".py").replace("/", ".")
        script = _HIDDEN_TEST.format(module=module, name=self.function.name, cases=case_pairs(self.hidden))
        tests = {f"test_hidden.py::case_{number}": case for number, case in enumerate(self.hidden)}
        return {
            "instance_id": self.id,
            "split": self.function.split,
            "family": self.function.family,
            "bug": self.bug.kind,
            "repo_path": f"repos/{self.id}",
            "function": f"{path}::{self.function.name}",
            "problem_statement": self.problem,
            "test_command": f"{LIMITED_PYTHON} test_hidden.py",
            "patch": _diff(buggy_file, fixed_file, f"a/{path}", f"b/{path}"),
            "test_patch": _diff("", script, "/dev/null", "b/test_hidden.py"),
            "FAIL_TO_PASS": [test for test, case in tests.items() if case in self.failing],
            "PASS_TO_PASS": [test for test, case in tests.items() if case not in self.failing],
        }


def read_functions(folder: Path) -> Iterator[StarterFunction]:
    """Read the functions of a folder that has one subfolder for each split, and in it one file for each family."""
    for path in sorted(folder.glob("*/*.py")):
        text = path.read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            assert isinstance(node, ast.FunctionDef)
            yield StarterFunction(
                name=node.name,
                family=path.stem,
                split=path.parent.name,
                parameters=tuple(argument.arg for argument in node.args.args),
                source=f"{ast.get_source_segment(text, node)}\n",
            )


def case_pairs(cases: list[CallCase]) -> list[tuple[str, object]]:
    """Return the cases as a test script holds them."""
    return [(case.call, case.expected) for case in cases]


def generate_tasks(function: StarterFunction) -> Iterator[StarterTask]:
    """Yield the function's tasks. Its name seeds every draw, so they are the same on every machine."""
    random = Random(function.name)
    cases = _draw_cases(function, random)
    source = PythonSource(function.source)
    bugs = possible_bugs(source, source.functions[function.name], _BUG_KINDS)
    random.shuffle(bugs)
    count = 0
    for bug in bugs:
        if task := _task_for(f"{function.name}-{count + 1}", function, bug, cases):
            yield task
            count += 1
            if count == _BUGS_PER_FUNCTION[function.split]:
                return


def _task_for(task_id: str, function: StarterFunction, bug: InjectedBug, cases: list[CallCase]) -> StarterTask | None:
    """Return the task for a bug that gives wrong answers, rather than crashes, to enough calls for both tests."""
    buggy = compile_function(bug.source, function.name)
    results = {case.call: call_with_line_limit(buggy, case.arguments) for case in cases}
    failing = [case for case in cases if results[case.call] != case.expected]
    showable = [case for case in failing if _is_showable(results[case.call])]
    if not showable or any(isinstance(result, TimeoutError) for result in results.values()):
        return None

    shown = min(showable[:4], key=lambda case: len(f"{case.call}{results[case.call]!r}"))
    others = [case for case in cases if case is not shown]
    visible = [shown, *others[-(_VISIBLE_CASES - 1) :]]
    hidden = [case for case in failing if case not in visible][: _HIDDEN_CASES // 2]
    if len(hidden) < 2:
        return None
    unused = [case for case in cases if case not in visible + hidden]
    hidden += _rare_results_first(unused)[: _HIDDEN_CASES - len(hidden)]
    return StarterTask(
        id=task_id,
        function=function,
        bug=bug,
        problem=f"{shown.call} returns {results[shown.call]!r}, but should return {shown.expected!r}.",
        visible=visible,
        hidden=hidden,
        failing=failing,
    )


def _is_showable(result: object) -> bool:
    return not isinstance(result, Exception) and len(repr(result)) <= MAX_RESULT_CHARACTERS


def _draw_cases(function: StarterFunction, random: Random) -> list[CallCase]:
    correct = compile_function(function.source, function.name)
    cases = {}
    for _ in range(_ARGUMENT_DRAWS):
        arguments = draw_arguments(function.parameters, random)
        call = f"{function.name}({', '.join(map(repr, arguments))})"
        expected = call_with_line_limit(correct, arguments)
        if not isinstance(expected, Exception):
            cases[call] = CallCase(arguments, call, expected)
    return _rare_results_first(list(cases.values()))[:_MAX_CASES]


def _rare_results_first(cases: list[CallCase]) -> list[CallCase]:
    """Sort the cases so that every result occurs before any repeats. Then always returning False does not pass."""
    occurrences = Counter[str]()
    ranks = {}
    for case in cases:
        result = repr(case.expected)
        occurrences[result] += 1
        ranks[case.call] = occurrences[result]
    return sorted(cases, key=lambda case: ranks[case.call])


def _diff(old: str, new: str, old_name: str, new_name: str) -> str:
    lines = difflib.unified_diff(old.splitlines(keepends=True), new.splitlines(keepends=True), old_name, new_name)
    return "".join(lines)
