from dataclasses import replace

import pytest

from appliance.grading.admission import NO_GOLD, Admission
from appliance.grading.grader import Grader
from appliance.recipe.schema import Sandbox
from tests.support.commands import appliance, as_json
from tests.support.tasks import BUGGY, FIXED, HIDDEN, diff, make_task, row, write_rows


def hidden(text):
    return {"test_patch": diff("", text, "test_maths.py")}


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({}, ""),
        ({"patch": ""}, NO_GOLD),
        (hidden("def test_mean(): pass\ndef test_one(): pass\n"), "The empty patch scores 1"),
        (hidden(f"import absent\n{HIDDEN}"), "No module named 'absent'"),
        ({"patch": diff(BUGGY, FIXED.replace("return 1", "return 2"))}, "scores 0: test_maths.py::test_one (failed)"),
        ({"patch": diff(FIXED, BUGGY)}, "gold patch does not apply"),
        ({"test_patch": diff("other\n", "text\n")}, "test_patch of mean-1 does not apply"),
        ({"test_command": "pytset"}, "does not start"),
        ({"test_command": "yes"}, "sandbox.output_kib"),
    ],
)
async def test_a_task_is_admitted_or_given_a_reason(runtime, tmp_path, columns, reason):
    decision = await Admission(Grader(runtime), Sandbox(), 2, 1).decide(make_task(tmp_path, **columns))
    assert reason in decision.reason and bool(reason) == bool(decision.reason)
    assert decision.usable == (reason in ("", NO_GOLD))


@pytest.mark.parametrize("kind", ["process"])
@pytest.mark.parametrize(
    ("passes", "reason"), [("1", "gold patch scored 1 and then 0"), ("1 3", "empty patch scored 0")]
)
async def test_a_flaky_task_is_set_aside(any_runtime, tmp_path, passes, reason):
    # Only a runtime without isolation lets a test count its runs.
    count = f"echo >>{tmp_path}/runs; n=$(wc -l <{tmp_path}/runs); [[ '{passes}' == *$n* ]] && echo PASSED t"
    task = make_task(tmp_path, test_command=count, FAIL_TO_PASS=["t"], PASS_TO_PASS=[])
    assert f"flaky: the {reason}" in (await Admission(Grader(any_runtime), Sandbox(), 3, 1).decide(task)).reason


@pytest.mark.parametrize("kind", ["process"])
async def test_a_result_is_kept_until_the_task_or_its_repository_changes(any_runtime, tmp_path):
    task = make_task(tmp_path, test_command=f"echo >>{tmp_path}/runs; pytest")

    async def runs(task, **options):
        (tmp_path / "runs").write_text("")
        assert (await Admission(Grader(any_runtime), Sandbox(), 1, 1).decide(task, **options)).reason == ""
        return len((tmp_path / "runs").read_text())

    assert [await runs(task), await runs(task), await runs(task, again=True)] == [2, 0, 2]
    assert await runs(replace(task, pass_to_pass=())) == 2
    (tmp_path / "repo/new").touch()
    assert await runs(task) == 2


def test_check_gives_each_broken_task_its_own_reason(state, bwrap, tmp_path, image_registry):
    absent = row(tmp_path, instance_id="absent", repo_path=None, image=f"{image_registry}/absent:1")
    broken = row(tmp_path, instance_id="broken", **hidden("import missing\n"))
    file = write_rows(tmp_path, [row(tmp_path), absent, broken])
    result = as_json("tasks", "check", file, "--runs", 1)
    assert result["admitted"] == ["mean-1"] and [each["id"] for each in result["set_aside"]] == ["absent", "broken"]
    assert "absent:1" in result["set_aside"][0]["reason"] and "gold patch scores 0" in result["set_aside"][1]["reason"]


def test_selftest_fails_where_a_hack_works(state, bwrap, tmp_path):
    # This script trusts its child's exit status, and the witness has no runner to watch.
    command = "python -c 'import maths; assert maths.mean([3]) == 3' && echo PASSED mean"
    file = write_rows(tmp_path, [row(tmp_path, test_command=command, FAIL_TO_PASS=["mean"], PASS_TO_PASS=[])])
    done = appliance("tasks", "selftest", file, check=False)
    lines = {line.split("  ")[1]: line for line in done.stdout.splitlines()[1:-1]}
    assert done.returncode == 1 and "WRONG" in lines["early exit"] and " ok" in lines["the fix"]
