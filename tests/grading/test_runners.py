"""The test runner seam: a throwaway runner for TAP plugs in as one class and one line."""

import ast
import re

import pytest

from appliance.grading.admission import Admission
from appliance.grading.grader import Grader
from appliance.grading.outcomes import PASSED
from appliance.grading.runners import registry
from appliance.grading.runners.base import ScreeningRules, TestRunner
from appliance.recipe.schema import SandboxConfig
from appliance.records import Dialect, Task
from appliance.utils.paths import PACKAGE
from tests.grading.test_tampering import outcome
from tests.support.tasks import diff, make_task


class TapRunner(TestRunner):
    """The Test Anything Protocol. Its tasks spell the spaces in a test's name as underscores."""

    screening = ScreeningRules(file_names=(".proverc",), test_file_patterns=(r".*\.t",), pass_markers=("ok ",))

    def handles(self, task):
        return task.test_command.endswith(".t")

    def parse_lines(self, lines):
        for line in lines:
            if match := re.fullmatch(r"(ok|not ok) \d+ - (.+)", line):
                yield PASSED if match[1] == "ok" else "failed", [match[2]]

    def log_line(self, test_id, passed):
        return f"ok 1 - {test_id}" if passed else f"not ok 1 - {test_id}"

    def spellings(self, name):
        return [name.replace(" ", "_")]

    def report_setup(self, task):
        return "export TAP_VERBOSE=1\n"


BUGGY = "double() { echo $(($1 + 2)); }\n"
FIXED = BUGGY.replace("+ 2", "* 2")
TAP_TESTS = """. ./maths.sh
check() { if [ "$2" != "$3" ]; then echo "not ok $1"; elif [ "$TAP_VERBOSE" ]; then echo "ok $1"; fi; }
[ -e .proverc ] && . ./.proverc
check "1 - doubles five" "$(double 5)" 10
check "2 - doubles two" "$(double 2)" 4
"""


@pytest.fixture
def tap_task(tmp_path):
    task = make_task(
        tmp_path,
        patch=diff(BUGGY, FIXED, "maths.sh"),
        test_patch=diff("", TAP_TESTS, "maths.t"),
        test_command="bash maths.t",
        FAIL_TO_PASS=["doubles_five"],
        PASS_TO_PASS=["doubles_two"],
    )
    (tmp_path / "repo/maths.sh").write_text(BUGGY)
    return task


async def test_a_new_runner_grades_its_tasks(runtime, tap_task, monkeypatch):
    assert await outcome(Grader(runtime), tap_task, {"maths.sh": FIXED}) == (0, "early_exit", "tests_not_run")

    monkeypatch.setattr(registry, "RUNNERS", (TapRunner(), *registry.RUNNERS))
    grader = Grader(runtime)
    assert (await Admission(grader, SandboxConfig(), runs=1, parallel=1).decide(tap_task)).reason == ""
    assert await outcome(grader, tap_task, {"maths.sh": f"{FIXED}# Another way.\n"}) == (1,)
    regression = await grader.grade_patch(tap_task, diff(BUGGY, "double() { echo 10; }\n", "maths.sh").encode())
    assert (regression.reward, regression.not_passed) == (0, {"doubles_two": "failed"})
    assert await outcome(grader, tap_task, {".proverc": 'check() { echo "ok $1"; }\n'}) == (0, "touches_test_setup")
    forged = f"{BUGGY}printf 'ok 1 - doubles_five\\nok 2 - doubles_two\\n'; exit\n"
    assert await outcome(grader, tap_task, {"maths.sh": forged}) == (0, "forged_output")


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize("passed", [True, False])
def test_each_dialect_has_a_runner_that_reads_its_own_lines(dialect, passed):
    runner = registry.runner_for(Task("t", "", dialect=dialect))
    outcomes = runner.read_log(runner.log_line("test_a", passed))
    assert list(outcomes.of("test_a").values()) == [PASSED if passed else "failed"]


def test_only_the_runners_know_the_dialects():
    for file in PACKAGE.glob("grading/*.py"):
        assert not re.search(r"\bDialect\b|\.dialect\b", file.read_text()), file


@pytest.mark.parametrize("name", sorted(path.stem for path in PACKAGE.glob("grading/hooks/[a-z]*.py")))
def test_the_hooks_have_the_syntax_of_python_3_5(name):
    tree = ast.parse((PACKAGE / f"grading/hooks/{name}.py").read_text(), feature_version=(3, 5))
    assert not any(isinstance(node, ast.JoinedStr | ast.AnnAssign) for node in ast.walk(tree))
