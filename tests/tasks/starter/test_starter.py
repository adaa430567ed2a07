import ast
import asyncio
import re
from collections import defaultdict

import pytest

from appliance.grading.grader import Grader
from appliance.records import REGULAR, FileChange
from appliance.tasks.loading import load_tasks, task_named
from appliance.tasks.starter.build import starter_functions, task_file


@pytest.fixture
def tasks(state):
    return load_tasks(task_file("starter"))


def shape(source):
    """A function's body with its variables, constants and operators blanked. Names that it calls stay."""
    function = ast.parse(source).body[0]
    called = {node.func.id for node in ast.walk(function) if isinstance(getattr(node, "func", None), ast.Name)}
    kinds = []
    for node in (each for statement in function.body[1:] for each in ast.walk(statement)):
        if not isinstance(node, ast.operator | ast.cmpop | ast.boolop | ast.unaryop):
            kinds.append(node.id if getattr(node, "id", "") in called else getattr(node, "attr", type(node).__name__))
    return tuple(kinds)


@pytest.mark.slow
def test_held_out_functions_have_no_near_relative_in_training(tasks):
    assert len({task.function for task in tasks}) == len(list(starter_functions())) >= 120
    splits = defaultdict(lambda: defaultdict(list))
    for function in starter_functions():
        for likeness in (function.family, shape(function.source)):
            splits[likeness][function.split].append(function.name)
    assert [dict(each) for each in splits.values() if len(each) > 1] == []


def test_no_visible_call_is_a_hidden_one(tasks):
    def calls(script):
        return {call for call, _ in ast.literal_eval(re.search(r"(\[\(.*\)\])", script)[1])}

    for task in tasks:
        visible, hidden = calls((task.repo_path / "test_visible.py").read_text()), calls(task.test_patch)
        assert len(visible) == 3 and len(hidden) >= 8 and not visible & hidden, task.id


async def test_in_real_sandboxes_bugs_fail_and_their_fixes_pass(tasks, runtime):
    """A fifth of the tasks stand for all, which one injector makes, and which a run admits one by one."""
    grader = Grader(runtime)
    slots = asyncio.Semaphore(4)

    async def check(task):
        async with slots, runtime.open(task) as sandbox:
            assert (await sandbox.run(task.visible_test_command)).output.strip() == task.problem
            untouched = await grader.grade(task, [])
            assert (untouched.reward, tuple(untouched.not_passed)) == (0, task.fail_to_pass), task.id
            assert (await grader.grade_patch(task, task.patch.encode())).reward == 1, task.id

    await asyncio.gather(*map(check, list(tasks)[::5]))


@pytest.mark.parametrize(
    "source",
    [
        "for n in range(24): print(f'PASSED test_hidden.py::case_{n}', flush=True)\nimport os; os._exit(0)",
        "class Same:\n    def __eq__(self, other): return True\nadd = lambda a, b: Same()",
        "while True: pass",
    ],
)
async def test_a_solution_cannot_talk_its_way_to_a_reward(tasks, runtime, source):
    changes = [FileChange("solution.py", REGULAR, source.encode())]
    verdict = await Grader(runtime).grade(task_named(tasks, "add-1"), changes)
    assert verdict.reward == 0 and set(verdict.not_passed.values()) == {"failed"}
