"""From one known bug to its statement and to the agent's copy, in real sandboxes."""

from dataclasses import replace

import pytest

from appliance.grading.admission import Admission
from appliance.grading.grader import Grader
from appliance.gym.build.candidates import CandidateRejected, single_function_candidate
from appliance.gym.build.project_tests import PYTEST, ProjectTests
from appliance.gym.build.statements.examples import verify_examples
from appliance.gym.build.statements.text import FailingExample
from appliance.gym.build.survey import ProjectSurvey
from appliance.gym.build.validator import CandidateValidator
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.tasks.formats.own_format import OwnFormat
from appliance.tasks.starter.source import PythonSource
from tests.gym.build.projects import example_in, write

CODE = '''class Scale:
    def __init__(self, factor):
        self.factor = factor

    def of(self, value):
        """Scale a value.

        >>> Scale(2).of(2)
        4
        >>> Scale(2).of(5)
        10"""
        return value * self.factor
'''
FIXTURES = {
    "conftest.py": "import pytest, scales\n@pytest.fixture\ndef scale(factor):\n    yield scales.Scale(factor)\n",
    "test_a.py": """import pytest
from decimal import Decimal
CASES = [([Decimal(n)], 3 * n) for n in (4, 50)]
@pytest.fixture(autouse=True)
def quiet(capsys):
    capsys.readouterr()
@pytest.fixture
def factor():
    return 3
@pytest.mark.parametrize("args, expected", CASES)
def test_of(scale, args, expected):
    unused = str(args)
    assert scale.of(*args) == expected, unused
""",
}
INHERITED = {
    "tests/__init__.py": "",
    "tests/base.py": """class Checks:
    def test_of(self):
        for value in (1.5, 4, 5):
            self.check(value)
    def check(self, value):
        self.assertEqual(self.scale.of(value), value * 3)
""",
    "tests/test_a.py": """import unittest
from scales import Scale
from .base import Checks
class TestScale(Checks, unittest.TestCase):
    FACTOR = 3
    def setUp(self):
        super().setUp()
        self.scale = Scale(self.FACTOR)
""",
}
ONE_CHECK = "from scales import Scale\ndef test_of():\n    assert Scale(3).of(4) == 12\n"


async def row_for(runtime, folder, files, passing, required_call=""):
    """The row of the bug that adds in the place of multiplying. Its task runs only the first test's file."""
    repo = write(folder / "repo", {"scales.py": CODE} | files)
    tests = ProjectTests(runtime, Task("p", "", repo_path=repo, test_command=PYTEST), PYTEST)
    survey = ProjectSurvey(
        install="",
        command=PYTEST,
        pytest=PYTEST,
        passing=passing,
        green=True,
        seconds=5.0,
        file_seconds={},
        lines={},
        notes=[],
    )
    candidate = single_function_candidate(
        origin="injected",
        kind="operator",
        file=tests.read_file("scales.py"),
        function="Scale.of",
        buggy=PythonSource(CODE.replace("value * self", "value + self")),
        test_files=[passing[0].partition("::")[0]],
    )
    admission = Admission(Grader(runtime), SandboxConfig(), 0, 1)
    validator = CandidateValidator("p", folder / "t.jsonl", tests, survey, admission)
    row, _ = await validator.validate(replace(candidate, required_call=required_call))
    return row


async def test_parameters_and_fixtures_become_values(runtime, tmp_path):
    row = await row_for(
        runtime, tmp_path, FIXTURES, [f"test_a.py::test_of[{case}]" for case in ("args0-12", "args1-150")]
    )
    lines = example_in(row["problem_statement"]).splitlines()
    assert sorted(lines[:-1]) == ["from decimal import Decimal", "import scales"]
    assert lines[-1] == "assert scales.Scale(3).of(Decimal('4')) == 12"
    assert row["problem_statement"].endswith("It fails with `AssertionError`. The left side is `Decimal('7')`.")


async def test_marks_under_other_names_are_left_out(runtime, tmp_path):
    test = """import pytest
from marks import quick
from scales import Scale
cases = pytest.mark.parametrize
@quick
@cases("value", [4, 5])
def test_of(value):
    assert Scale(3).of(value) == 3 * value
"""
    files = {"marks.py": "import pytest\nquick = pytest.mark.skipif(False, reason='slow')\n", "test_a.py": test}
    row = await row_for(runtime, tmp_path, files, ["test_a.py::test_of[4]", "test_a.py::test_of[5]"])
    assert row["example"].startswith("from scales import Scale\n") and "pytest" not in row["example"]


async def test_a_decorator_that_the_test_needs_stays(runtime, tmp_path):
    test = """from scales import Scale
from units import in_threes
@in_threes
def test_of(factor=None):
    assert Scale(factor).of(4) == 12
    assert Scale(factor).of(5) == 15
"""
    files = {"units.py": "def in_threes(test):\n    return lambda: test(3)\n", "test_a.py": test}
    row = await row_for(runtime, tmp_path, files, ["test_a.py::test_of"])
    assert "@in_threes\ndef example(factor=None):" in row["example"] and row["example"].endswith("\nexample()")


async def test_an_easy_tasks_example_calls_the_faulty_function(runtime, tmp_path):
    files = {
        "triple.py": "from scales import Scale\ndef f(x):\n    return Scale(3).of(x)\n",
        "test_a.py": "from triple import f\ndef test_f():\n    assert f(5) == 15\n    assert f(6) == 18\n",
    }
    with pytest.raises(CandidateRejected, match="no short example calls its function"):
        await row_for(runtime, tmp_path / "indirect", files, ["test_a.py::test_f"], "of")
    files["test_a.py"] += ONE_CHECK
    row = await row_for(runtime, tmp_path / "both", files, ["test_a.py::test_f", "test_a.py::test_of"], "of")
    assert row["example"] == "from scales import Scale\nassert Scale(3).of(4) == 12"


async def test_an_example_that_only_calls_a_helper_is_not_shown(runtime, tmp_path):
    files = {
        "checks.py": "from scales import Scale\ndef check_all():\n    assert Scale(3).of(5) == 15\n",
        "test_a.py": "from checks import check_all\ndef test_all():\n    check_all()\n" + ONE_CHECK,
    }
    row = await row_for(runtime, tmp_path, files, ["test_a.py::test_all", "test_a.py::test_of"])
    assert row["example"] == "from scales import Scale\nassert Scale(3).of(4) == 12"


async def row_with_doctest_table(runtime, folder, table):
    files = {"test_a.py": ONE_CHECK + "    assert Scale(3).of(5) == 15\n"}
    files["manual.py"] = f"from scales import Scale\n{table}\n"
    return await row_for(runtime, folder, files, ["test_a.py::test_of"])


@pytest.mark.parametrize(
    "table",
    [
        '__test__ = {"of": ">>> Scale(3).of(7)\\n21\\n>>> 1\\n1"}',
        '__test__ = {}\n__test__["of"] = ">>> Scale(3).of(7)\\n21"',
        '__test__ = {"of": """\n>>> 1\n1\\n>>> Scale(3).of(7)\n21\n"""}',
    ],
)
async def test_a_task_is_left_out_if_a_doctest_that_it_breaks_cannot_be_removed(runtime, tmp_path, table):
    with pytest.raises(CandidateRejected, match="cannot be taken out"):
        await row_with_doctest_table(runtime, tmp_path, table)


@pytest.mark.parametrize(
    "table",
    [
        '__test__ = {"of": """>>> 1 + 1\n2\n>>> Scale(3).of(7)\n21\n"""}',
        'TEXT = """\\\n>>> 1 + 1\n2\n>>> Scale(3).of(7)\n21\n"""\n__test__: dict = {"of": TEXT}',
        '"""Example:\n    >>> Scale(3).of(7)\n    21\nReturns:\n    A number.\n"""',
    ],
)
async def test_only_the_broken_example_is_removed_from_a_doctest(runtime, tmp_path, table):
    row = await row_with_doctest_table(runtime, tmp_path, table)
    changes = row["setup_patch"].partition("+++ b/manual.py\n")[2].partition("diff --git")[0]
    changed = [line[1:].strip() for line in changes.split("\n") if line.startswith(("-", "+"))]
    assert changed == [">>> Scale(3).of(7)", "21"]


async def test_a_broken_example_is_removed_from_each_kind_of_document(runtime, tmp_path):
    documents = ["README.RST", "docs/README", "docs/a.markdown", "docs/b.mdx", "docs/c.qmd", "docs/d.adoc"]
    files = dict.fromkeys(documents, ">>> from scales import Scale\n>>> Scale(3).of(7)\n21\n")
    files["test_a.py"] = ONE_CHECK + "    assert Scale(3).of(5) == 15\n"
    row = await row_for(runtime, tmp_path, files, ["test_a.py::test_of"])
    assert row["setup_patch"].count("\n->>> Scale(3).of(7)\n-21\n") == len(documents)


async def test_an_inherited_test_stands_alone_and_is_hidden(runtime, tmp_path):
    row = await row_for(runtime, tmp_path, INHERITED, ["tests/test_a.py::TestScale::test_of"])
    assert "self" not in row["example"] and "check(4)" in row["example"] and "for " not in row["example"]
    assert "-    def test_of(self):" in row["setup_patch"]


async def test_a_task_is_left_out_if_answering_its_example_scores(runtime, tmp_path):
    same_input = "def test_again():\n    assert str(Scale(3).of(4)) == '12'\n"
    with pytest.raises(CandidateRejected, match="answering only its example would score"):
        await row_for(
            runtime, tmp_path, {"test_a.py": ONE_CHECK + same_input}, ["test_a.py::test_of", "test_a.py::test_again"]
        )


async def test_nothing_that_fails_stays_in_the_agents_copy(runtime, tmp_path):
    files = {
        "test_a.py": ONE_CHECK + "    assert Scale(3).of(5) == 15\n",
        "test_b.py": ONE_CHECK + "def test_factor():\n    assert Scale(3).factor == 3\n",
        "README.md": "```pycon\n>>> Scale(1).factor\n1\n>>> Scale(7).of(7)\n49\n```\n",
    }
    row = await row_for(
        runtime, tmp_path, files, ["test_a.py::test_of", "test_b.py::test_of", "test_b.py::test_factor"]
    )
    task = OwnFormat().task(row, tmp_path / "t.jsonl")
    async with runtime.open(task) as sandbox:
        assert await sandbox.read_text("README.md") == "```pycon\n>>> Scale(1).factor\n1\n```\n"
        code = await sandbox.read_text("scales.py")
        assert ">>> Scale(2).of(2)" in code and "of(5)" not in code
        assert "1 passed in" in (await sandbox.run(PYTEST)).output
    assert [line for line in row["patch"].splitlines() if line.startswith("+ ")] == [
        "+        return value * self.factor"
    ]

    stated = FailingExample(row["example"], "AssertionError", [], None)
    with pytest.raises(CandidateRejected, match="does not fail as stated"):
        await verify_examples(runtime, task, [], [replace(stated, error="KeyError")])
    with pytest.raises(CandidateRejected, match="fails with the fix too"):
        await verify_examples(runtime, task, [], [stated])
