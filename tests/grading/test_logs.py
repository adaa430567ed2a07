"""Real logs and their makers' verdicts, and our reading of real runners' output beside swebench's."""

import importlib
import importlib.util
import json
import sys
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.grading.outcomes import PASSED
from appliance.grading.reward import PatchTrial, compute_verdict
from appliance.grading.run_tests import TestRun as Run
from appliance.grading.runners.registry import runner_for
from appliance.records import Dialect, Task
from appliance.sandbox.client import CommandResult
from tests.conftest import missing
from tests.support.commands import ROOT

LOGS = ROOT.parent / "shared/data/logs"
needs_logs = pytest.mark.skipif(not LOGS.is_dir(), reason="../shared/data is absent.")


def verdict_on(log, dialect, fail_to_pass, pass_to_pass=()):
    task = Task("t", "", fail_to_pass=tuple(fail_to_pass), pass_to_pass=tuple(pass_to_pass), dialect=dialect)
    runner = runner_for(task)
    run = Run(result=CommandResult(1, log, ""), hook_outcomes=runner.outcomes([]), log_outcomes=runner.read_log(log))
    return compute_verdict(task, PatchTrial(run), PatchTrial(run), by_gold=False)


@needs_logs
def test_every_real_log_gives_its_reference_verdict():
    pairs = [(log, log.with_suffix(".report.json")) for log in LOGS.glob("local/*.txt")]
    pairs += [(log, log.with_name("report.json")) for log in LOGS.glob("swesmith/*__*/test_output.txt")]
    assert len(pairs) == 7
    for log, path in pairs:
        report = json.loads(path.read_text())
        lists = [report["tests_status"][name] for name in ("FAIL_TO_PASS", "PASS_TO_PASS")]
        dialect = Dialect.SYMPY if "sympy" in log.name else Dialect.PYTEST
        verdict = verdict_on(log.read_text(), dialect, *(each["success"] + each["failure"] for each in lists))
        assert verdict.reward == report.get("resolved", report.get("status") == "RESOLVED_FULL"), log
        assert set(verdict.not_passed) == {test for each in lists for test in each["failure"]}, log


@needs_logs
def test_the_logs_before_and_after_a_bug_give_its_lists():
    folder = LOGS / "swesmith/validation"
    report = json.loads((folder / "report.json").read_text())
    for name, failing in (("test_output.txt", report["FAIL_TO_PASS"]), ("test_output_pre_gold.txt", [])):
        verdict = verdict_on(
            (folder / name).read_text(), Dialect.PYTEST, report["FAIL_TO_PASS"], report["PASS_TO_PASS"]
        )
        assert (verdict.reward, list(verdict.not_passed)) == (not failing, failing)


@pytest.mark.parametrize("failing", ["FAILED t.py::f[a b] - assert 1 - 1", "t.py::f[a b] FAILED   [ 50%]"])
def test_a_failure_outweighs_a_pass_in_either_order(failing):
    for lines in ([failing, "PASSED t.py::f[a c]"], ["PASSED t.py::f[a c]", failing]):
        assert verdict_on("\n".join(lines), Dialect.PYTEST, ["t.py::f[a"]).reward == 0
    assert verdict_on("PASSED t.py::f[a b]\nPASSED t.py::f[a c]", Dialect.PYTEST, ["t.py::f[a"]).reward == 1


@pytest.fixture(scope="module")
def swebench():
    """Its parsers alone. The packages above them import Docker, Modal and pandas."""
    spec = importlib.util.find_spec("swebench") or missing("swebench is missing.")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("swebench", "swebench.harness", "swebench.harness.log_parsers"):
            patch.setitem(sys.modules, name, package := types.ModuleType(name))
            package.__path__ = [spec.submodule_search_locations[0] + name.removeprefix("swebench").replace(".", "/")]
        yield importlib.import_module("swebench.harness.log_parsers.python")


def agree(parser, log, dialect):
    """Each id that the makers would put into a task means to us what it meant to them."""
    theirs = parser(log, None)
    ours = runner_for(Task("t", "", dialect=dialect)).read_log(log)
    assert theirs
    for test, status in theirs.items():
        assert (set(ours.of(test).values()) == {PASSED}) == (status == "PASSED"), (test, log)


PARAMETERS = ["", "[1]", "[a b]", "[a  b]", "[/usr/lib/x]", "[//host/x]", "[/a/*]", "[MouseButton.LEFT]", "[[1]-a b]"]


@pytest.mark.parametrize("parser", ["pytest", "pytest_options", "pytest_v2", "matplotlib", "seaborn"])
@given(st.lists(st.tuples(st.sampled_from(["PASSED", "FAILED"]), st.sampled_from(PARAMETERS)), min_size=1))
def test_pytest_ids_mean_what_they_mean_to_swebench(swebench, parser, tests):
    message = {"PASSED": "", "FAILED": " - assert 1 - 2"}
    lines = [f"{status} a/t.py::C::test_{n}{rest}{message[status]}" for n, (status, rest) in enumerate(tests)]
    agree(getattr(swebench, f"parse_log_{parser}"), "\n".join(lines), Dialect.PYTEST)


async def test_unittest_ids_mean_what_they_mean_to_swebench(swebench, runtime):
    tests = """import unittest
class T(unittest.TestCase):
    def test_a(self): pass
    def test_b(self): 'With a docstring.'
    def test_c(self): self.fail()
    def test_d(self):
        'Fails, with a docstring.'
        1 / 0
    def test_e(self): self.skipTest('later')
    def test_f(self):
        with self.subTest(n=1): pass
"""
    async with runtime.open(Task("t", "")) as sandbox:
        await sandbox.write_text("test_it.py", tests)
        log = (await sandbox.run("python -m unittest -v")).output
    assert len(swebench.parse_log_django(log, None)) >= 6
    agree(lambda *both: {k: v for k, v in swebench.parse_log_django(*both).items() if " " in k}, log, Dialect.DJANGO)


@needs_logs
def test_real_logs_mean_what_they_mean_to_swebench(swebench):
    for log in LOGS.glob("local/*.txt"):
        sympy = "sympy" in log.name
        parser = swebench.parse_log_sympy if sympy else swebench.parse_log_pytest
        # Its sympy parser also lists each failure under the file's name, which no task uses.
        plain = lambda *both, parser=parser: {k: v for k, v in parser(*both).items() if ".py:t" not in k}  # noqa: E731
        agree(plain, log.read_text(), Dialect.SYMPY if sympy else Dialect.PYTEST)
