import ast
import asyncio
import re
from collections import Counter

import pytest

from appliance.grading.grader import Grader
from appliance.tasks.loading import load_tasks
from appliance.tasks.starter.build import task_file
from appliance.tasks.starter.generator import read_functions
from appliance.utils.paths import shipped_path


@pytest.fixture
def tasks(state):
    return load_tasks(task_file("starter-tools"))


def functions():
    return [each for name in ("starter", "starter-tools") for each in read_functions(shipped_path("recipes") / name)]


def defined(task):
    """The names of each module's functions, by its path."""
    modules = [path for path in task.repo_path.glob("*/*.py") if path.name != "__init__.py"]
    return {path: [node.name for node in ast.parse(path.read_text()).body] for path in modules}


@pytest.mark.slow
def test_the_faulty_function_hides_among_others_and_none_held_out_is_seen_elsewhere(tasks):
    names = {task: task.function.partition("::")[2] for task in tasks}
    training = {each.name for each in functions() if each.split == "train"}
    for task, name in names.items():
        modules = defined(task)
        everything = [each for module in modules.values() for each in module]
        assert len(modules) >= 3 and min(map(len, modules.values())) >= 2 and everything.count(name) == 1
        assert set(everything) - {name} <= training and (name in training) == (task.split == "train")
        assert not any(path.name in task.problem for path in modules)
    assert Counter(task.split for task in tasks)["test"] >= 50


def test_no_training_function_is_a_test_function_under_other_names():
    def body(function):
        code = ast.unparse(ast.parse(function.source).body[0].body[1:])
        return re.sub(rf"\b({'|'.join(function.parameters)})\b", "_", code)

    train, test = ({body(each) for each in functions() if each.split == split} for split in ("train", "test"))
    assert len(train) > 200 and not train & test


async def test_in_real_sandboxes_the_check_shows_the_bug_and_the_fix_passes(tasks, runtime):
    grader = Grader(runtime)
    slots = asyncio.Semaphore(4)

    async def check(task):
        async with slots, runtime.open(task) as sandbox:
            assert (await sandbox.run(task.visible_test_command)).output.strip() == task.problem
            assert (await grader.grade(task, [])).reward == 0, task.id
            assert (await grader.grade_patch(task, task.patch.encode())).reward == 1, task.id

    await asyncio.gather(*map(check, list(tasks)[::60]))


async def test_the_check_ends_an_endless_loop(tasks, runtime):
    path, _, name = tasks[0].function.partition("::")
    async with runtime.open(tasks[0]) as sandbox:
        await sandbox.write_text(path, f"def {name}(*_):\n    while True:\n        pass\n")
        done = await sandbox.run(tasks[0].visible_test_command)
    assert (done.exit_code, done.limit) == (1, "") and "raises TimeoutError" in done.output
