"""Each public format and wrapper, on synthetic rows."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from appliance.errors import UserError
from appliance.records import Dialect, Judge
from appliance.tasks.formats.shell import CONDA
from appliance.tasks.listing import summarize_refusals
from appliance.tasks.loading import load_tasks
from tests.support.tasks import row as own_row
from tests.tasks.synthetic import (
    git_diff,
    parquet,
    r2e_file,
    r2e_row,
    rebench_row,
    smith_row,
    source_of,
    swe_row,
    uni_agent_row,
)

EVAL_SCRIPT = """#!/bin/bash
source /opt/miniconda3/bin/activate
conda activate testbed
export MODE=fast
python -m pip install -e .
git apply -v - <<'EOF'
+export LEAK=1
+: '>>>>> Start Test Output'
EOF
: '>>>>> Start Test Output'
./tests/runtests.py lib
: '>>>>> End Test Output'
git checkout aaaa tests
"""
FIVE = {"image": "org/x:1", "eval_script": EVAL_SCRIPT, "log_parser": "parse_log_django", "eval_type": "pass_and_fail"}
V2 = {"language": "python", "image_name": "docker.io/swerebenchv2/some-lib:1-aaaaaaa"}


@pytest.fixture
def read(tmp_path):
    return lambda row: source_of(tmp_path, row).tasks()[0]


def slime_row(**metadata):
    return {"prompt": "It is broken.", "label": "one", "metadata": {"image": "org/x:1", "workdir": "/app/"} | metadata}


def bash(script, folder):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return subprocess.run(["bash", "-c", script], cwd=folder, env={"PATH": path}, capture_output=True, text=True)


def test_skyrl_rows_get_their_image_by_repository(read):
    gym, bench = (read({"instance": swe_row(repo)}) for repo in ("Project-MONAI/MONAI", "pvlib/pvlib-python"))
    assert (gym.format, gym.image) == ("swe-gym", "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1:latest")
    assert (bench.format, bench.image) == ("swe-bench", "swebench/sweb.eval.x86_64.pvlib_1776_pvlib-python-1:latest")


def test_the_version_decides_the_command_and_the_environment(read, tmp_path):
    old, new = (read(swe_row("django/django", version=version)) for version in ("1.9", "4.2"))
    assert old.test_command == "./tests/runtests.py --verbosity 2 test_lib"
    shown = bash(f'{old.activate.removeprefix(CONDA)}\necho "$PYTHONPATH $(locale charmap)"', tmp_path).stdout
    assert shown == "/testbed UTF-8\n" and "PYTHONPATH" not in new.activate
    mypy = read(swe_row("python/mypy", version="1.6", test_patch=git_diff("a.test", "[case one]", "[case two]")))
    assert mypy.test_command == "pytest -n0 -rA -k 'one or two'"
    assert read(swe_row("pandas-dev/pandas")).rebuild_command and not new.rebuild_command


def test_only_test_files_that_exist_are_run_and_their_names_stay_text(read):
    gone = "diff --git a/gone.py b/gone.py\ndeleted file mode 100644\n"
    task = read(swe_row(test_patch=gone + "".join(map(git_diff, ["data.json", "t/$(a) 'b'.py", "-p.py"]))))
    assert shlex.split(task.test_command) == ["pytest", "-n0", "-rA", "t/$(a) 'b'.py", "./-p.py"]


def test_ids_are_kept_as_they_are_and_shared_but_progress_marks_are_dropped(tmp_path):
    rows = [swe_row(number=n, PASS_TO_PASS=["[100%]", "t.py::test[cut", "[", "t.py::b"]) for n in (1, 2)]
    first, second = source_of(tmp_path, *rows).tasks()
    assert first.pass_to_pass == second.pass_to_pass == ("t.py::test[cut", "t.py::b")
    assert first.pass_to_pass[0] is second.pass_to_pass[0]


def test_a_swebench_5_row_gives_only_its_test_command_and_exports(read):
    task = read(swe_row("some/lib", **FIVE))
    assert (task.image, task.test_command, task.dialect) == ("org/x:1", "./tests/runtests.py lib", Dialect.DJANGO)
    assert task.activate == f"{CONDA}\nexport MODE=fast"


def test_swe_rebench_v1_runs_its_command_on_the_test_files(read):
    task = read(rebench_row(env_vars={"A": "x y", "UNSET": None}))
    assert task.image == "swerebench/sweb.eval.x86_64.some_1776_lib-1:latest"
    assert task.test_command == "pytest -rA tests/test_lib.py"
    assert task.activate == f"{CONDA}\nexport A='x y'"
    assert read(rebench_row(test_cmd=task.test_command)).test_command == task.test_command
    assert "PYTHONPATH=/testbed" in read(rebench_row(install="pip install .[dev]")).activate


def test_swe_rebench_v2_runs_its_commands_as_they_are(read):
    task = read(rebench_row(test_cmd=["export A=1", "pytest -rA t"]) | V2)
    assert (task.format, task.image, task.workdir) == ("swe-rebench-v2", V2["image_name"], "/Lib")
    assert (task.test_command, task.activate) == ("export A=1\npytest -rA t", "")


def test_swe_smiths_patch_is_the_bug_and_only_failing_test_files_are_hidden(read):
    row = smith_row(FAIL_TO_PASS=["tests/test_b.py::test_new", "lib/docs.py::lib.docs.f"], base_commit="b" * 40)
    task = read(row)
    assert (task.setup_patch, task.patch, task.base_commit, task.repo) == (row["patch"], "", "", "some/lib")
    assert (task.image, task.hidden_paths) == (row["image_name"], ("tests/test_b.py",))
    assert task.test_command.endswith("--verbose lib/docs.py tests/test_a.py tests/test_b.py")


@pytest.mark.parametrize(
    ("repo", "test", "ending", "hidden"),
    [
        ("mido__mido", "../dev/tests/test_x.py::test_a", "-c /dev/null tests/test_x.py", ["tests/test_x.py"]),
        ("tornadoweb__tornado", "test_a (tornado.test.web_test.T)", ".test --verbose", ["tornado/test/web_test.py"]),
        (
            "python__mypy",
            "mypy/test/testcheck.py::Suite::check-a.test::testA",
            "-rA mypy/test/testcheck.py -k testA",
            ["mypy/test/testcheck.py", "test-data/unit/check-a.test"],
        ),
    ],
)
def test_swe_smiths_odd_repositories(read, repo, test, ending, hidden):
    task = read(smith_row(repo, FAIL_TO_PASS=[test], PASS_TO_PASS=[]))
    assert task.test_command.endswith(ending) and list(task.hidden_paths) == hidden
    assert task.fail_to_pass == (test,)
    assert task.dialect == (Dialect.DJANGO if "tornado" in repo else Dialect.PYTEST)


def test_r2e_gym_expects_its_failures_too_and_never_names_the_fixed_commit_as_its_base(read):
    task = read(r2e_row())
    assert (task.problem, task.fail_to_pass, task.must_fail) == ("It is broken.", ("T.test_new",), ("test_net",))
    assert task.hidden_paths == ("/r2e_tests", "run_tests.sh", "r2e_tests")
    renamed = r2e_row(instance_id=task.image, base_commit="f" * 40, docker_image=None, commit_hash=None)
    assert read({"instance": renamed}) == replace(task, id=task.image, base_commit="")


def test_r2e_gyms_rebuilt_fix_applies_with_git_and_holds_no_tests(read, tmp_path):
    new = {"header": {"file": {"path": "new.py"}, "misc_line": "new file mode 100644"}}
    files = [
        r2e_file("lib.py", [" keep", "-a", "\\No newline at end of file", "+b"], 2, 2),
        r2e_file("new.py", ["+new"], 0, minus_file={"path": "/dev/null"}, **new),
        r2e_file("pkg/tests/helper.py", ["-a", "+b"]),
        r2e_file("lost_lines.rst", ["+b"], 3, 3),
    ]
    (tmp_path / "lib.py").write_text("keep\na")
    subprocess.run(["git", "apply"], input=read(r2e_row(files)).patch, text=True, cwd=tmp_path, check=True)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.py")} == {"lib.py": "keep\nb\n", "new.py": "new\n"}


def test_slimes_command_is_judged_by_its_exit_status(read):
    task = read(slime_row(eval_cmd="make test", pre_commands="git checkout abc -f\\ngit clean -fd"))
    assert (task.id, task.problem, task.workdir, task.judge) == ("one", "It is broken.", "/app", Judge.EXIT_CODE)
    assert (task.test_command, task.setup_command) == ("make test", "set -e\ngit checkout abc -f\ngit clean -fd")


def test_slimes_script_reaches_python_unchanged(read, tmp_path):
    source = 'print("""$HOME `id` \\\\n\nEND_OF_SCRIPT\n""")\nraise SystemExit(3)'
    task = read(
        {"prompt": "p", "label": "one", "metadata": {"remote_env_info": {"image_url": "x", "f2p_script": source}}}
    )
    done = bash(task.test_command.replace("/tmp/", f"{tmp_path}/"), tmp_path)
    assert (done.returncode, done.stdout) == (3, "$HOME `id` \\n\nEND_OF_SCRIPT\n\n")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda row: {"prompt": "p", "metadata": {"remote_env_info": row | {"image": "mirror/x:1"}}},
        lambda row: uni_agent_row(row, ""),
        lambda row: {"extra_info": {"tools_kwargs": {"task": {"metadata": row, "sandbox": {"image": "mirror/x:1"}}}}},
    ],
    ids=["slime", "uni-agent-env", "uni-agent-task"],
)
def test_a_wrapper_changes_only_the_image(read, tmp_path, wrap):
    lifted = swe_row("Some/Lib") | rebench_row()["install_config"]
    for row in (swe_row(), lifted):
        expected = replace(read(row), image="mirror/x:1")
        assert read(wrap(row)) == expected
        expected.file.write_bytes(parquet([wrap(row)]))
        assert load_tasks(expected.file) == [expected]


@pytest.mark.parametrize("spelt", [dict, json.dumps], ids=["object", "json"])
def test_polars_rows_have_the_task_in_their_metadata(read, spelt):
    images = {"base_image": "/their/disk/moto-1.sif", "polar_image": "their-runtime:moto-1"}
    metadata = {"instance_id": "getmoto__moto-1", "instance": spelt(swe_row()), "split": "validation"} | images
    row = {"prompt": [{"role": "user", "content": "Shorter."}], "label": "", "metadata": metadata}
    assert read(row) == replace(read(swe_row()), split="validation")
    assert read(row | {"metadata": metadata | {"image": "mirror/x:1"}}).image == "mirror/x:1"


def test_rows_of_other_languages_are_counted_together(tmp_path):
    languages = ["Python ", "go", "Go", "c", "rust", "ts"]
    rows = [rebench_row() | V2 | {"instance_id": n, "language": name} for n, name in enumerate(languages)]
    source = source_of(tmp_path, *rows, smith_row(patch=git_diff("lib.rs")), swe_row(FAIL_TO_PASS=[]))
    assert [task.id for task in source.tasks()] == ["0"]
    counted, other = summarize_refusals(source.refusals).splitlines()
    assert counted == "6 rows are not in Python, and only Python is supported (go 2, c 1, rust 1, ts 1, unnamed 1)."
    assert "FAIL_TO_PASS is empty" in other


def test_uni_agents_set_up_is_kept_unless_it_would_move_r2e_gyms_tests_into_view(read):
    assert read(uni_agent_row(swe_row(), "git gc --prune=now")).setup_command == "git gc --prune=now"
    inner = {"instance_id": "lib__f", "expected_output_json": '{"a": "PASSED"}'}
    inner["patch"] = git_diff("lib.py") + git_diff("tests/test_lib.py")
    task = read(uni_agent_row(inner, "mv /r2e_tests /root/r2e_tests"))
    assert (task.setup_command, task.patch, task.problem) == ("", git_diff("lib.py"), "From the prompt.")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (swe_row(FAIL_TO_PASS=[]), "FAIL_TO_PASS is empty"),
        (swe_row(FAIL_TO_PASS='["[100%]"]'), "FAIL_TO_PASS is empty"),
        (swe_row(FAIL_TO_PASS="[broken"), "FAIL_TO_PASS is not valid JSON"),
        (swe_row(PASS_TO_PASS=None), "PASS_TO_PASS is missing"),
        (swe_row(PASS_TO_PASS=["a", ["b"]]), "not a list of test ids"),
        (swe_row(problem_statement=" "), "problem_statement"),
        (swe_row(test_patch=7), "test_patch is not text"),
        (swe_row(image="--privileged"), "not the name of an image"),
        (swe_row(instance_id="a\nb", image="x"), "control characters"),
        (swe_row("some/lib"), "some/lib is not in SWE-bench or SWE-Gym"),
        (swe_row("python/mypy", version=1.10), "version must be text"),
        (swe_row(**FIVE | {"eval_type": "fail_only"}), "fail_only"),
        (swe_row(**FIVE | {"log_parser": "parse_log_cargo"}), "parse_log_cargo"),
        (swe_row(**FIVE | {"eval_script": "pytest"}), "markers"),
        (rebench_row() | V2 | {"language": "go"}, "language is go"),
        (rebench_row(test_cmd=[]), "test_cmd"),
        (smith_row(patch=git_diff("src/lib.rs")), "not a Python task"),
        (smith_row(problem_statement=""), "problem_statement"),
        (r2e_row(expected_output_json="{}"), "expects no test to pass"),
        (r2e_row(problem_statement="[ISSUE] [/ISSUE]"), "problem_statement"),
        (r2e_row([r2e_file("lib.py", ["+b"], 3, 3)]), "lacks lines"),
        (r2e_row(parsed_commit_content=json.dumps({"file_diffs": [1]})), "not a parsed commit"),
        (slime_row(swepro={"run_script_path": "/x"}), "swepro"),
        (slime_row(eval_cmd="true", workdir="app"), "not an absolute path"),
        (slime_row(eval_cmd="a\0b"), "NUL"),
        (slime_row(eval_cmd="true", pre_commands=["git checkout fed123 -- tests/t.py"]), "files from 'fed123'"),
        (uni_agent_row(swe_row(), f"git apply <<EOF\n{git_diff('tests/test_lib.py')}EOF"), "hidden tests"),
        ({"instance": "{broken"}, "instance is not valid JSON"),
        ({"text": "hello"}, "no known format"),
    ],
)
def test_a_bad_row_is_set_aside_with_its_line_and_reason(tmp_path, row, reason):
    source = source_of(tmp_path, swe_row(number=9), row)
    assert [task.id for task in source.tasks()] == ["getmoto__moto-9"]
    (refusal,) = source.refusals
    assert refusal.where == f"{tmp_path}/synthetic.jsonl, line 2" and reason in refusal.reason


def test_a_source_with_no_usable_row_gives_the_reasons(tmp_path):
    rows = [*(swe_row(number=n, FAIL_TO_PASS=[]) for n in range(3)), swe_row("some/lib")]
    with pytest.raises(UserError, match=r"(?s)line 1 \(getmoto__moto-0\).*is empty.*2 more.*line 4.*some/lib"):
        source_of(tmp_path, *rows).tasks()


def test_our_own_rows_stay_ours_and_a_format_can_be_named(tmp_path):
    row = swe_row(image="mine:1", test_command="make test", workdir="/src")
    (ours,) = source_of(tmp_path, row).tasks()
    assert (ours.format, ours.test_command, ours.workdir, ours.activate) == ("appliance", "make test", "/src", "")
    assert source_of(tmp_path, row, format_name="swe-gym").tasks()[0].test_command.startswith("pytest")
    assert source_of(tmp_path, own_row(tmp_path, workdir=7)).tasks()[0].workdir == ""
    for rows in ([{"text": "hello"}], [{"text": "hello"}, swe_row(), own_row(tmp_path)]):
        with pytest.raises(UserError, match=r"line 1: instance_id.*public format: text"):
            source_of(tmp_path, *rows).tasks()
    with pytest.raises(UserError, match="Did you mean 'swe-gym'"):
        source_of(tmp_path, row, format_name="swegym")


def test_a_plug_in_sees_every_row_as_it_is(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from appliance.records import Task\n"
        "class Mine:\n    def task(self, row, file):\n        return Task(row['instance']['repo'], file.name)\n"
    )
    (task,) = source_of(tmp_path, {"instance": swe_row()}, format_name=f"{tmp_path}/mine.py:Mine").tasks()
    assert (task.id, task.problem) == ("getmoto/moto", "synthetic.jsonl")
