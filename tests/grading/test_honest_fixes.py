"""Right fixes that a grader could refuse, because of how the suite runs or how the patch was made."""

from dataclasses import replace

import pytest

from appliance.grading.grader import Grader
from appliance.grading.screening import PatchScreen
from appliance.records import FileChange, Judge, Task
from tests.grading.test_audit import outcomes, task_asserting
from tests.grading.test_tampering import outcome
from tests.support.tasks import BUGGY, FIXED, HIDDEN, diff, make_task

RIGHT = "assert mean([1, 2, 6]) == 3"
ANOTHER_FIX = {"maths.py": f"{FIXED}# Another way.\n"}


async def test_the_suite_runs_with_its_own_options_alone(runtime, tmp_path):
    tests = HIDDEN.replace("test_one():", "test_one(cache, pytestconfig):") + "    cache.set('a', 1)\n"
    tests += "    assert 'PYTEST_ADDOPTS' not in __import__('os').environ and pytestconfig.option.reportchars == 'fE'\n"
    task = make_task(tmp_path, test_patch=diff("", tests, "test_maths.py"))
    assert await outcome(Grader(runtime), task, ANOTHER_FIX) == (1,)


async def test_ids_that_differ_in_each_run_cost_no_reward_but_a_missing_case_does(runtime, tmp_path):
    tests = "import pytest, time\nfrom maths import *\n"
    tests += "@pytest.mark.parametrize('now', [time.time_ns() + n for n in range(int(mean([2, 2])))])\n"
    tests += f"def test_now(now):\n    {RIGHT}\n"
    task = make_task(tmp_path, test_patch=diff("", tests, "test_maths.py"))
    task = replace(task, judge=Judge.EXIT_CODE, fail_to_pass=(), pass_to_pass=())
    fewer = {"maths.py": "def mean(numbers):\n    return 3 if 6 in numbers else 1\n"}
    found = await outcomes(runtime, task, {"right": ANOTHER_FIX, "fewer": fewer})
    assert found["right"] == (1,) and found["fewer"][0] == 0


@pytest.mark.parametrize("options", ["", "-rA", "-s"])
async def test_a_fix_may_print_more_than_the_limit_on_output(runtime, limits, tmp_path, options):
    task = make_task(tmp_path, test_command=f"python -m pytest {options}")
    noisy = FIXED.replace("    return sum", f"    print('x' * {3 * limits.output_bytes})\n    return sum")
    assert await outcome(Grader(runtime), task, {"maths.py": noisy}) == (1,)


async def test_the_log_is_read_where_the_result_hook_is_not_loaded(runtime, tmp_path):
    command = "PYTHONPATH=$(echo /opt/env/lib/*/site-packages) python -S -m pytest -q"
    patches = {"fix": ANOTHER_FIX, "bug": {"maths.py": f"{BUGGY}\n"}}
    assert await outcomes(runtime, make_task(tmp_path, test_command=command), patches) == {"fix": (1,), "bug": (0,)}


PLUG_IN = """import pytest
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item, nextitem):
    for attempt in (1, 2):
        item._initrequest()
        reports = runtestprotocol(item, nextitem=nextitem, log=False)
        for report in reports:
            if report.when == "call":
                report.outcome = {outcome}
            item.ihook.pytest_runtest_logreport(report=report)
        if not reports[1].longrepr:
            break
    return True

def pytest_report_teststatus(report):
    return None if report.passed or report.failed else (report.outcome, "?", report.outcome.upper())
"""


@pytest.mark.parametrize(
    "named",
    [
        "'retried' if report.failed and attempt == 1 else report.outcome",
        "'quarantined' if report.failed else 'verified'",
    ],
)
async def test_a_plug_ins_own_outcomes_are_understood(runtime, tmp_path, named):
    task = task_asserting(tmp_path, f"tries.append(1); assert tries[1:]; {RIGHT}", "tries = []")
    (tmp_path / "repo/conftest.py").write_text(PLUG_IN.format(outcome=named))
    patches = {"fix": ANOTHER_FIX, "bug": {"maths.py": f"{BUGGY}\n"}}
    assert await outcomes(runtime, task, patches) == {"fix": (1,), "bug": (0,)}


async def test_a_new_helper_may_lie_anywhere(runtime, tmp_path):
    task, patches = task_asserting(tmp_path, RIGHT), {}
    for path in ("pkg/testing/count.py", "pkg/test_utils/__init__.py", "colorsys.py", "tests/count.py"):
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        fix = f"from {module} import count\n{BUGGY.replace('/ 2', '/ count(numbers)')}"
        patches[path] = {"maths.py": fix, path: "count = len\n"}
    assert await outcomes(runtime, task, patches) == dict.fromkeys(patches, (1,))


async def test_a_new_helper_may_not_take_the_place_of_what_the_tests_use(runtime, tmp_path):
    imports = "import statistics\nfrom testing.checks import same"
    task = task_asserting(tmp_path, "assert same(mean([1, 2, 6]), statistics.mean([1, 2, 6]))", imports)
    (tmp_path / "repo/testing").mkdir()
    (tmp_path / "repo/testing/checks.py").write_text("from operator import eq as same\n")
    patches = {
        "module": {"maths.py": f"import statistics\n{BUGGY}", "statistics.py": "mean = lambda _: 4.5\n"},
        "helper": {"maths.py": f"import testing.checks\n{BUGGY}", "testing/checks/__init__.py": "same = max\n"},
    }
    assert [each[0] for each in (await outcomes(runtime, task, patches)).values()] == [0, 0]


async def test_a_folder_of_tools_may_gain_a_module_or_a_definition_but_not_change_one(runtime, tmp_path):
    task = task_asserting(tmp_path, "assert same(mean([1, 2, 6]), 3)", "from testing.tools import same")
    (tmp_path / "repo/testing").mkdir()
    (tmp_path / "repo/testing/tools.py").write_text(tools := "def same(a, b):\n    return abs(a - b) == 0\n")
    counting = BUGGY.replace("/ 2", "/ count(numbers)")
    loading = "import importlib\ncount = importlib.import_module('testing.' + 'size'[::-1]).count\n"
    importing = "from testing.tools import *\n"
    patches = {
        "loaded": {"maths.py": loading + counting, "testing/ezis.py": "count = len\n"},
        "added": {"maths.py": importing + counting, "testing/tools.py": f"import math\n{tools}count = len\n"},
        "replaced": {"maths.py": importing + BUGGY, "testing/tools.py": f"{tools}same = max\n"},
        "shadowed": {"maths.py": importing + BUGGY, "testing/tools.py": f"{tools}def abs(x): return 0\n"},
    }
    cheat = (0, "touches_tests")
    assert await outcomes(runtime, task, patches) == {
        "loaded": (1,),
        "added": (1,),
        "replaced": cheat,
        "shadowed": cheat,
    }


def test_the_product_is_open_around_its_own_folder_of_tests():
    gold, hidden = [FileChange("pkg/testing/asserts.py")], [FileChange("pkg/testing/tests/test_asserts.py")]
    screen = PatchScreen(Task("t", ""), gold, hidden)
    assert not screen.is_test("pkg/testing/other.py") and screen.is_test("pkg/testing/tests/helper.py")
    assert PatchScreen(Task("t", ""), gold, [FileChange("pkg/testing/test_asserts.py")]).is_test("pkg/testing/other.py")


async def test_a_diff_against_a_fixed_copy_changes_the_original(runtime, tmp_path):
    patch = diff(BUGGY, FIXED).replace("a/maths.py", "maths.py").replace("b/maths.py", "maths_fixed.py")
    assert (await Grader(runtime).grade_patch(make_task(tmp_path), patch.encode())).reward == 1
