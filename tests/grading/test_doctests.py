"""Tasks whose tests are doctests, which lie in files that a fix may change."""

import ast

import pytest

from appliance.grading.doctests import with_examples_of
from appliance.grading.grader import Grader
from appliance.records import REGULAR, FileChange
from tests.grading.test_audit import outcomes
from tests.grading.test_tampering import outcome
from tests.support.tasks import diff, make_task

EXAMPLE = '    """Half of it.\n\n    >>> half(8)\n    4\n    """\n'
BUGGY = f"def half(n):\n{EXAMPLE}    return n // 4\n"
FIXED = BUGGY.replace("// 4", "// 2")


def doctest_task(folder, source=BUGGY, gold=FIXED, **columns):
    lists = {"FAIL_TO_PASS": ["halves.py::halves.half"], "PASS_TO_PASS": [], "test_patch": ""}
    defaults = {"patch": diff(source, gold, "halves.py"), "test_command": "python -m pytest --doctest-modules", **lists}
    task = make_task(folder, **defaults | columns)
    (folder / "repo/halves.py").write_text(source)
    return task


async def test_the_official_examples_are_what_runs(runtime, tmp_path):
    cheats = {
        "output": BUGGY.replace("    4\n", "    2\n"),
        "skipped": BUGGY.replace("half(8)", "half(8)  # doctest: +SKIP"),
        "an example before": BUGGY.replace("    >>> half", "    >>> half = lambda _: 4\n    >>> half"),
        "set at import": f"{BUGGY}half.__doc__ = '>>> 1\\n1'\n",
    }
    honest = {
        "fix": FIXED.replace("Half", "One half"),
        "more": FIXED.replace("    4\n", "    4\n    >>> half(2)\n    1\n"),
    }
    patches = {name: {"halves.py": text} for name, text in (cheats | honest).items()}
    expected = dict.fromkeys(cheats, (0, "touches_tests")) | dict.fromkeys(honest, (1,))
    assert await outcomes(runtime, doctest_task(tmp_path), patches) == expected


async def test_the_official_examples_also_run_under_unittest(runtime, tmp_path):
    loader = "import doctest, halves\ndef load_tests(*_):\n    return doctest.DocTestSuite(halves)\n"
    columns = {"test_patch": diff("", loader, "test_docs.py"), "test_command": "python -m unittest"}
    task = doctest_task(tmp_path, FAIL_TO_PASS=["halves.half"], **columns)
    edited = {"halves.py": BUGGY.replace("    4\n", "    2\n")}
    assert await outcome(Grader(runtime), task, edited) == (0, "touches_tests")


async def test_a_fix_need_not_guess_the_gold_patchs_new_example(runtime, tmp_path):
    task = doctest_task(tmp_path, gold=FIXED.replace("    4\n", "    4\n    >>> half(20)\n    10\n"))
    patches = {"fix": {"halves.py": FIXED}, "constant": {"halves.py": BUGGY.replace("n // 4", "4")}}
    assert await outcomes(runtime, task, patches) == {"fix": (1,), "constant": (0,)}


async def test_an_example_that_is_itself_the_bug_stays_open(runtime, tmp_path):
    wrong = FIXED.replace("    4\n", "    5\n")
    patches = {"corrected": {"halves.py": f"{FIXED}\n"}, "only touched": {"halves.py": f"{wrong}\n"}}
    assert await outcomes(runtime, doctest_task(tmp_path, wrong), patches) == {"corrected": (1,), "only touched": (0,)}


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n    def half(n):\n        return n\n",
        "class A:\n    def half(n): return n\n",
        "class A:\n    def half(n):\n        @print\n        def inner(): pass\n",
        "\ufeffclass A:\r\n    def half(n):\r\n        'é' '''\r\n        ü'''; return 'ß'\r\n",
    ],
)
def test_a_docstring_is_put_back_however_the_function_is_laid_out(source):
    official = FileChange("a.py", REGULAR, "class A:\n    def half(n):\n        \">>> 'é'\\n'é'\"\n".encode())
    restored = ast.parse(with_examples_of(official, FileChange("a.py", REGULAR, source.encode())).data)
    function = restored.body[0].body[0]
    assert ast.get_docstring(function) == ">>> 'é'\n'é'"
    assert ast.dump(function.body[-1]) == ast.dump(ast.parse(source.encode()).body[0].body[0].body[-1])
