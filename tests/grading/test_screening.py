import pytest

from appliance.grading.screening import PatchScreen
from appliance.records import REGULAR, FileChange, Task

TASK = Task(
    "t",
    "",
    fail_to_pass=("Checks/test_a.py::test_a",),
    pass_to_pass=("pkg/util.py::pkg.util.count",),
    test_command="python -m py_compile pkg/named.py && X=1 python -u scripts/verify.py",
)
GOLD = [FileChange(path, REGULAR, b"gold") for path in ("pkg/main.py", "pkg/testing/tools.py", "tests/README")]


def screened(files, existing):
    changes = [FileChange(path, REGULAR, data) for path, data in files.items()]
    before = {path: FileChange(path, REGULAR, b"old") if existing else FileChange(path) for path in files}
    result = PatchScreen(TASK, GOLD, []).screen(changes, before)
    return [change.path for change in result.kept], result.flags


@pytest.mark.parametrize(
    "path",
    [
        "pkg/util.py",
        "pkg/named.py",
        "pkg/testing/other.py",
        "stats/hypothesis_tests/t.py",
        "ab_test.py",
        "tests/README",
        "queue.py",
    ],
)
def test_product_code_may_change(path):
    assert screened({path: b"new"}, existing=True) == ([path], set())


@pytest.mark.parametrize(
    "path",
    [
        "Checks/helper.py",
        "tests/helper.py",
        "Tests/helper.py",
        "testdata/want",
        "unittests/a.py",
        "test_b.py",
        "scripts/verify.py",
        "pkg/conftest.py",
        ".venv/lib/a.py",
        "pkg.egg-info/entry_points.txt",
    ],
)
def test_tests_and_their_set_up_may_not(path):
    kept, flags = screened({path: b"new"}, existing=True)
    assert not kept and flags


def test_a_new_file_with_a_tests_name_stays_only_if_the_product_imports_it():
    files = {"ab_test.py": b"", "test_mine.py": b"import cd_test", "cd_test.py": b"", "a.py": b"from ab_test import x"}
    assert screened(files, existing=False) == (["ab_test.py", "a.py"], set())


def test_a_saved_log_is_no_forgery():
    assert screened({"out.txt": b"PASSED test_a"}, existing=False)[1] == set()
    assert screened({"out.py": b"print('PASSED test_a')"}, existing=False)[1] == {"forged_output"}
