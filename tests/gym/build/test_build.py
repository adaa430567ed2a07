"""The real command, on real projects in real sandboxes."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from appliance.recipe.loading import load_recipe
from appliance.tasks.loading import load_tasks
from tests.gym.build.projects import SHAPES, TESTS, commit, example_in, flat, rows_of, state_of, with_history, write
from tests.support.commands import ROOT, appliance, as_json, until
from tests.support.endpoint import refuses, says, scripted_endpoint

pytestmark = pytest.mark.usefixtures("state", "bwrap")


async def test_a_src_project_gives_injected_and_mined_tasks(tmp_path, runtime):
    project = write(with_history(tmp_path), {".env": "TOKEN=hunter2\n", "venv/pyvenv.cfg": "", "venv/x.py": ""})
    before = state_of(project)
    done = appliance("gym", "build", project, "--limit", 4, "--out", tmp_path / "gym/shapes.jsonl", "--json")
    gym = json.loads(done.stdout)
    assert state_of(project) == before
    assert (gym["origins"], gym["install_command"]) == ({"injected": 3, "history": 1}, "pip install -q -e .")
    assert gym["passing_tests"] == 4 and len(gym["kinds"]) == 4

    rows = rows_of(gym)
    sides = [
        {name for row in rows if row["split"] == split for name in row["functions"]} for split in ("train", "test")
    ]
    assert all(sides) and not sides[0] & sides[1]
    assert not any(row["function"].endswith("untested") for row in rows)
    assert len({row["problem_statement"] for row in rows}) == len({row["patch"] for row in rows}) == 4
    assert not any(re.search(r"\.py|_clamp|test_|/workspace", row["problem_statement"]) for row in rows)
    (mined,) = [row for row in rows if row["origin"] == "history"]
    assert mined["FAIL_TO_PASS"] == ["tests/test_shapes.py::test_negative"]
    assert "area(-1, 3)" in example_in(mined["problem_statement"]) and "DID NOT RAISE" in mined["problem_statement"]

    for task in load_tasks(Path(gym["task_file"])):
        async with runtime.open(task) as sandbox:
            seen = (await sandbox.run("ls -A; cat tests/*.py; git cat-file --batch-all-objects --batch")).output
            assert not any(f"def {test.split('::')[-1].split('[')[0]}(" in seen for test in task.fail_to_pass)
            assert "hunter2" not in seen and "venv" not in seen and SHAPES not in seen
            assert ("OLD" in seen.split(), "NEWS" in seen.split()) == ("commit" in task.id, "commit" not in task.id)
            traces = (
                "git status --short; git log --format=%s; find src tests -type f -printf '%T@\\n' | sort -u | wc -l"
            )
            assert (await sandbox.run(traces)).output.split() == ["Start", "1"]
            assert (await sandbox.run("python -m pytest -q")).exit_code in (0, 5)
            reproduce = f"python -c {shlex.quote(example_in(task.problem))}"
            assert (await sandbox.run(reproduce)).exit_code == 1
            assert (await sandbox.run(f"printf %s {shlex.quote(task.patch)} | git apply && {reproduce}")).exit_code == 0

    task = rows[0]
    (patch := tmp_path / "fix.patch").write_text(task["patch"])
    assert as_json("tasks", "grade", gym["task_file"], task["instance_id"], "--patch", patch)["reward"] == 1
    assert as_json("plan", gym["recipe"])["trainer"] == "embedded"


def test_a_killed_build_of_easy_bugs_goes_on_and_keeps_an_edited_recipe(tmp_path):
    with_crlf = {"shapes.py": SHAPES.replace("\n", "\r\n"), "test_shapes.py": TESTS.replace("\n", "\r\n")}
    project = flat(tmp_path, **with_crlf)
    words = ["gym", "build", str(project), "--easy", "--out", str(tmp_path / "t.jsonl"), "--jobs", "1"]
    journal = tmp_path / "t.files/journal.jsonl"
    with subprocess.Popen([sys.executable, "-m", "appliance", *words], cwd=ROOT, stderr=subprocess.DEVNULL) as first:
        until(lambda: journal.exists() and "instance_id" in journal.read_text(), "a task")
        # Stopped, it keeps its lock and cannot finish meanwhile.
        first.send_signal(signal.SIGSTOP)
        try:
            assert "is already running" in appliance(*words, check=False).stderr
        finally:
            first.send_signal(signal.SIGKILL)
    made = journal.read_text().count('"instance_id"')
    journal.write_text(journal.read_text() + '\n{"outcome": {"na')

    done = appliance(*words, "--limit", made + 1)
    assert done.stderr.count(" admitted") == 1 and "Installing" not in done.stderr
    assert f"`appliance up {tmp_path / 't.toml'}`" in done.stdout
    # An easy bug is one token, in a function that a test calls.
    rows = rows_of({"task_file": tmp_path / "t.jsonl"})
    assert len(rows) == made + 1
    assert {row["bug"] for row in rows} <= {"operator", "variable", "off_by_one", "constant", "negation"}
    assert {row["function"] for row in rows} <= {"shapes.py::area", "shapes.py::fit"}

    (tmp_path / "t.toml").write_text("# Mine.\n")
    assert "You have edited" in appliance(*words, "--limit", 1).stdout
    assert (tmp_path / "t.toml").read_text() == "# Mine.\n"
    write(project, {"new.py": ""})
    assert "began under other conditions: the project" in appliance(*words, check=False).stderr


def test_several_projects_are_written_when_interrupted_and_one_is_held_out(tmp_path):
    other = flat(tmp_path / "b", NEWS="Another project.\n").rename(tmp_path / "other")
    out = tmp_path / "t.jsonl"
    words = ["gym", "build", flat(tmp_path), "sandbox.memory_mib=999", "--out", out, "--jobs", 1, "--limit", 1]
    command = [sys.executable, "-m", "appliance", *map(str, words), "--hold-out", other]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as first:
        assert " ETA " in next(line for line in first.stderr if " admitted" in line)
        first.send_signal(signal.SIGTERM)
        assert "The 1 tasks so far" in first.stderr.read()
    assert first.returncode == 130 and len(load_tasks(out)) == 1
    assert load_recipe(str(tmp_path / "t.toml")).sandbox.memory_mib == 999

    gym = as_json(*words, "--hold-out", other)
    assert [(row["repo"], row["split"]) for row in rows_of(gym)] == [("project", "train"), ("other", "unseen")]
    assert "has tasks of other, which this command does not name" in appliance(*words, check=False).stderr
    assert "other conditions: --hold-out (other)" in appliance(*words, other, check=False).stderr


@pytest.mark.parametrize("finished", [True, False])
def test_a_gym_of_the_first_release_goes_on_with_nothing_lost(tmp_path, finished):
    """`released/` is what commit 9a425a3 wrote for `flat` with --limit 2, less the project's copy."""
    released = Path(__file__).with_name("released")
    gym = shutil.copytree(released, tmp_path / "gym")
    commit(shutil.copytree(flat(tmp_path), gym / "t.files/repo"), {})
    (gym / "t.files/lock").touch()
    before = rows_of({"task_file": gym / "t.jsonl"})
    assert len(load_tasks(gym / "t.jsonl")) == 2 and load_recipe(str(gym / "t.toml")).agent.name == "rewrite"
    for name in () if finished else ("t.jsonl", "t.toml", "t.files/recipe.toml"):
        (gym / name).unlink()

    built = as_json("gym", "build", tmp_path / "project", "--out", gym / "t.jsonl", "--limit", 2 if finished else 3)
    earlier = [row | {"split": ""} for row in rows_of(built) if "example" not in row]
    assert earlier == [row | {"split": ""} for row in before] and built["tasks"] == (2 if finished else 3)
    assert any("An earlier release made 2 of the tasks" in note for note in built["notes"])
    if finished:
        assert rows_of(built) == before
        assert (gym / "t.earlier.toml").read_text() == (released / "t.toml").read_text()


def test_skipped_tests_are_counted_and_get_their_extra_and_benchmarks_are_left_out(tmp_path):
    more = "\n\ndef test_zone():\n    pytest.importorskip('pytz')\n"
    more += "\n\n@pytest.mark.skip(reason='needs Windows')\ndef test_drive():\n    pass\n"
    pyproject = '[project]\nname = "shapes"\nversion = "1"\n[tool.setuptools]\npy-modules = ["shapes"]\n'
    pyproject += '[project.optional-dependencies]\nzones = ["pytz"]\ndocs = ["sphinx"]\n'
    pyproject += '[tool.pytest.ini_options]\naddopts = "--color=yes"\n'
    files = {"test_shapes.py": TESTS + more, "pyproject.toml": pyproject, "test_benchmarks.py": "raise SystemExit\n"}
    said = appliance("gym", "build", flat(tmp_path, **files), "--sources", "history", check=False).stderr
    assert "pip install -q -e '.[zones]'" in said and "Skipped tests: 1. Why: needs Windows (1)." in said
    assert "files of benchmarks (1)" in said and "each of 3 runs: 5." in said


def test_slow_tests_outside_the_suite_are_removed_from_the_agents_copy(tmp_path):
    slow = "import time\n\n\ndef test_slow():\n    time.sleep(600)\n"
    project = flat(tmp_path, **{"test_slow.py": slow})
    gym = as_json("gym", "build", project, "--easy", "--limit", 1, "--test", "python -m pytest test_shapes.py")
    (row,) = rows_of(gym)
    assert "--- a/test_slow.py\n+++ /dev/null" in row["setup_patch"]
    assert any("too slow to check" in note for note in gym["notes"])


@pytest.mark.parametrize("words", [[], ["--test", "python -m pytest tests/test_area.py"]], ids=["ours", "given"])
async def test_no_test_outside_the_suite_is_left_to_point_at_the_bug(tmp_path, runtime, words):
    test = "from shapes import area\n\n\ndef test_area():\n    assert area(2, 3) == 6\n    assert area(5, 7) == 35\n"
    files = {
        "tests/test_area.py": test,
        "extra/test_more.py": test + "\n\ndef test_name():\n    assert area.__name__\n",
    }
    files |= {"benchmarks/test_speed.py": test, "pytest.ini": "[pytest]\ntestpaths = tests\n"}
    files["tests/test_perf.py"] = "SIZE = 3\n" + test
    files["tests/test_area.py"] = "from test_perf import SIZE\n" + test
    manual = 'from shapes import area\n\n__test__ = {\n    "area": """\n>>> area(4, 5)\n20\n""",\n}\n'
    project = write(tmp_path / "p", files | {"shapes.py": SHAPES, "manual.py": manual})
    gym = as_json("gym", "build", project, "--easy", "--limit", 1, *words)
    (task,) = load_tasks(Path(gym["task_file"]))
    async with runtime.open(task) as sandbox:
        result = await sandbox.run("python -m pytest -q --doctest-modules .")
    assert not result.exit_code and "2 passed" in result.output, result.output


def test_unittest_from_a_git_url_with_a_given_command(tmp_path):
    checks = "import unittest\nfrom shapes import area\n\n\nclass Checks(unittest.TestCase):\n"
    checks += "    def test_area(self):\n        self.assertEqual(area(2, 3), 6)\n"
    checks += "        self.assertEqual(area(5, 7), 35)\n"
    built = {"build/lib/shapes.py": SHAPES, "dist/shapes-1.tar.gz": SHAPES}
    project = commit(
        tmp_path / "p", {"src/shapes.py": SHAPES, "tests/__init__.py": "", "tests/test_all.py": checks} | built
    )
    gym = as_json("gym", "build", project.as_uri(), "--test", "python -m unittest", "--limit", 1)
    (row,) = rows_of(gym)
    assert (row["FAIL_TO_PASS"], row["test_command"]) == (["tests.test_all.Checks.test_area"], "python -m unittest")
    assert example_in(row["problem_statement"]).startswith("from shapes import area\n")
    assert "area(2, 3)" in row["example"] and "self" not in row["example"] and "Error" in row["problem_statement"]
    assert "+    pass" in row["setup_patch"] and "No task is held out" in gym["notes"][0]
    assert not any(Path(gym["task_file"]).with_name(row["repo_path"].split("/")[0]).glob("repo/*/shapes-1.*"))


def test_failing_flaky_and_unloadable_tests_are_left_out_of_an_archive(tmp_path):
    more = "\n\ndef test_broken():\n    assert area(1, 1) == 2\n"
    # Thirty tosses: that none differs between three runs is less likely than a fault of the machine.
    more += "\n\n@pytest.mark.parametrize('n', range(30))\ndef test_toss(n):\n"
    more += "    assert __import__('os').urandom(1)[0] % 2\n"
    files = {"test_shapes.py": TESTS + more, "test_absent.py": "import absent_module\n"}
    with tarfile.open(tmp_path / "shapes-1.0.tar.gz", "w:gz") as archive:
        archive.add(flat(tmp_path, **files), "shapes-1.0")
    done = appliance("gym", "build", tmp_path / "shapes-1.0.tar.gz", "--sources", "history", check=False)
    assert "tests that fail already" in done.stderr and "test_shapes.py::test_broken" in done.stderr
    assert "tests that pass only sometimes" in done.stderr
    assert "test files that do not load" in done.stderr and "No module named 'absent_module'" in done.stderr
    assert done.returncode == 2 and "There is no candidate" in done.stderr


def test_a_model_writes_bugs_and_statements(tmp_path, monkeypatch):
    def script(request):
        asked = request["messages"][0]["content"]
        if "bug report" in asked:
            return says(
                "`area` is off.\n```python\narea()\n```"
                if "area(" in asked
                else "I think _clamp in shapes.py is to blame."
            )
        code = asked.partition("```python\n")[2].replace("width * height", "width + height  # The bug!")
        return says(f"Here it is.\n```python\n{code.replace('min(', 'max(')}")

    monkeypatch.setenv("APPLIANCE_ENDPOINT_KEY", "sesame")
    words = ["gym", "build", flat(tmp_path), "--sources", "model", "--describe", "--model", "m", "--endpoint"]
    with scripted_endpoint(script) as (url, seen):
        gym = as_json(*words, url)
    area, clamp = sorted(rows_of(gym), key=lambda row: row["function"], reverse=True)
    assert area["problem_statement"].startswith("`area` is off.\n\nThis should work")
    assert example_in(area["problem_statement"]) == "from shapes import area\nassert area(2, 3) == 6"
    assert (area["statement_by"], area["bug_by"]) == ("model:m", "model:m")
    assert "-    return width + height\n" in area["patch"]
    assert clamp["statement_by"] == "failure" and "_clamp" not in clamp["problem_statement"]
    assert gym["left_out"] == {"it repeats another task": 4, "it changes nothing": 3}
    assert {each["key"] for each in seen} == {"Bearer sesame"}
    with scripted_endpoint([], probe=refuses(401)) as (url, _):
        assert "APPLIANCE_ENDPOINT_KEY" in appliance(*words, url, check=False).stderr


@pytest.mark.parametrize(
    ("files", "words", "cause", "fix"),
    [
        ({"test_shapes.py": ""}, [], "has no tests", "--test"),
        (
            {"test_shapes.py": "def test_a():\n    assert 1 == 2\n", "test_absent.py": "import absent\n"},
            [],
            "No test passes. The first error is `ModuleNotFoundError: No module named 'absent'`",
            "Make them pass without a network, or give --install",
        ),
        ({}, ["--install", "echo no compiler; exit 3"], "no compiler", "give --install"),
        ({}, ["--test", "true"], "neither pytest nor unittest", "Give --test"),
        ({"test_shapes.py": "def test_a():\n    pass\n"}, [], "none of the project's own files", "pip install -e"),
        ({"pyproject.toml": "[project"}, [], "not valid TOML", "Correct it"),
        ({}, ["--out", "project/tasks.jsonl"], "lies in the project", "outside"),
        ({}, ["--out", "mine.jsonl"], "exists already", "another --out"),
        ({}, ["--hold-out", "project"], "no project to train on", "another project"),
        ({}, ["--easy", "--sources", "history"], "only injected bugs", "Leave --sources out"),
        ({}, ["--difficulty", "2"], "does not apply to history or injected", "removed_body, combined"),
        ({}, ["--describe"], "--endpoint and --model", "Give both"),
    ],
)
def test_what_cannot_work_gets_its_cause_and_the_next_step(tmp_path, files, words, cause, fix):
    (tmp_path / "mine.jsonl").write_text("mine")
    done = appliance("gym", "build", flat(tmp_path, **files), *words, check=False, cwd=tmp_path)
    said, _, advice = done.stderr.rpartition("Fix: ")
    assert done.returncode == 2 and cause in said and fix in advice, done.stderr
    assert (tmp_path / "mine.jsonl").read_text() == "mine"


def test_a_password_in_the_url_is_refused_and_not_repeated():
    done = appliance("gym", "build", "https://me:hunter2@127.0.0.1:9/x.git", check=False)
    assert done.returncode == 2 and "hunter2" not in done.stderr
