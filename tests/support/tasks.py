"""A small task whose hidden tests run under real pytest."""

import difflib
import json

from appliance.sandbox.workspace.capture import capture
from appliance.tasks.loading import load_tasks

BUGGY = 'def mean(numbers):\n    """The mean."""\n    return sum(numbers) / 2\n\n\ndef one():\n    return 1\n'
FIXED = BUGGY.replace("/ 2", "/ len(numbers)")
HIDDEN = (
    "from maths import mean, one\n\n\ndef test_mean():\n    assert mean([1, 2, 6]) == 3\n\n\n"
    "def test_one():\n    assert one() == 1\n"
)


def diff(old, new, path="maths.py"):
    names = (f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null")
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), *names))


def row(folder, **columns):
    (folder / "repo").mkdir(exist_ok=True)
    (folder / "repo/maths.py").write_text(BUGGY)
    return {
        "instance_id": "mean-1",
        "problem_statement": "`mean` is wrong for three numbers.",
        "repo_path": "repo",
        "patch": diff(BUGGY, FIXED),
        "test_patch": diff("", HIDDEN, "test_maths.py"),
        "test_command": "python -m pytest -q",
        "FAIL_TO_PASS": ["test_maths.py::test_mean"],
        "PASS_TO_PASS": ["test_maths.py::test_one"],
    } | columns


def write_rows(folder, rows):
    (folder / "tasks.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return folder / "tasks.jsonl"


async def changes_in(sandbox):
    """For changes that are within the limits."""
    return (await capture(sandbox, None)).changes


def make_task(folder, **columns):
    return load_tasks(write_rows(folder, [row(folder, **columns)]))[0]
