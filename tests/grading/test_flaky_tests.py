"""Tests that fail by chance. Only a runtime without isolation lets a test count its runs."""

import pytest

from appliance.grading.grader import Grader
from appliance.records import REGULAR, FileChange
from tests.support.tasks import BUGGY, FIXED, diff, make_task

pytestmark = pytest.mark.parametrize("kind", ["process"])

FIX = [FileChange("maths.py", REGULAR, FIXED.encode())]
WRONG = [FileChange("maths.py", REGULAR, BUGGY.replace("/ 2", "/ 4").encode())]


def flaky_task(folder, test, failing_runs):
    """A task whose `test` also fails in the given runs. The reference run is number 0."""
    command = f"n=$(cat {folder}/runs 2>/dev/null | wc -l); echo >>{folder}/runs\n"
    command += "grep -q 'len(numbers)' maths.py && bug=PASSED || bug=FAILED; other=PASSED\n"
    command += f"[[ '{failing_runs}' == *$n* ]] && {test}=FAILED\n"
    command += "echo $bug bug; echo $other other; [[ $bug$other != *FAILED* ]]"
    return make_task(folder, test_command=command, FAIL_TO_PASS=["bug"], PASS_TO_PASS=["other"])


def gradings(folder):
    return len((folder / "runs").read_text()) - 1


async def test_a_fix_keeps_its_reward_when_another_test_fails_once(any_runtime, tmp_path):
    verdict = await Grader(any_runtime).grade(flaky_task(tmp_path, "other", "1"), FIX)
    assert (verdict.reward, verdict.flags) == (1, ("flaky_test",))
    assert verdict.output.endswith("[other did not pass in a first run.]")


async def test_a_patch_file_gets_the_same_second_run(any_runtime, tmp_path):
    verdict = await Grader(any_runtime).grade_patch(flaky_task(tmp_path, "other", "1"), diff(BUGGY, FIXED).encode())
    assert (verdict.reward, verdict.flags) == (1, ("flaky_test",))


async def test_a_test_that_fails_twice_is_a_regression(any_runtime, tmp_path):
    verdict = await Grader(any_runtime).grade(flaky_task(tmp_path, "other", "1 2"), FIX)
    assert (verdict.reward, verdict.flags, verdict.not_passed) == (0, (), {"other": "failed"})
    assert gradings(tmp_path) == 2


async def test_a_chance_failure_is_not_copied_to_equal_patches(any_runtime, tmp_path):
    task, grader = flaky_task(tmp_path, "bug", "1 2"), Grader(any_runtime)
    assert [(await grader.grade(task, FIX)).reward for _ in range(5)] == [0, 0, 1, 1, 1]
    assert gradings(tmp_path) == 3


@pytest.mark.parametrize(("changes", "runs"), [(WRONG, 3), ([], 1)], ids=["wrong", "empty"])
async def test_a_real_failure_is_shared_in_the_end(any_runtime, tmp_path, changes, runs):
    task, grader = flaky_task(tmp_path, "other", ""), Grader(any_runtime)
    assert [(await grader.grade(task, changes)).reward for _ in range(5)] == [0] * 5
    assert gradings(tmp_path) == runs
