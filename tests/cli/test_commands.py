"""The real command: its mistakes, its version, and what it imports."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from appliance.machine.detect import visible_gpu_indices
from tests.support.commands import ROOT, appliance, as_json, coin_recipe
from tests.support.tasks import make_task

pytestmark = pytest.mark.usefixtures("state")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("up starter train.setps=1", "train.steps"),
        ("up agent.name=rewirte", "'rewrite'"),
        ("up sandbox.runtime=dokcer", "bubblewrap"),
        ("up model.name=./absent", "config.json"),
        ("up tasks.source=absent.jsonl", "absent.jsonl"),
        ("launch stauts", "'status'"),
        ("launch starter train.steps=0", "train.steps = 0"),
        ("status", "no run"),
        ("resume", "no run"),
        ("plan --machine absent.json", "absent.json"),
        ("tasks grade starter add-0 --patch /dev/null", "Did you mean 'add-"),
        ("tasks grade starter add-1 --patch absent.diff", "absent.diff"),
    ],
)
def test_a_users_mistake_exits_2_with_a_fix_and_starts_nothing(state, words, expected):
    done = appliance(*words.split(), check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr and "Fix: " in done.stderr and "Traceback" not in done.stderr
    assert not (state / "runs").exists()


@pytest.mark.parametrize("words", ["--version", "launch --version"])
def test_the_version_is_printed(words):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    done = appliance(*words.split())
    assert re.fullmatch(rf"appliance {re.escape(version)}(, commit [0-9a-f]{{40}})?\n", done.stdout)
    assert done.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "up starter train.trainer=slim",
        "doctor --full train.trainer=slim",
        "tune starter train.trainer=slim --search train.groups=2,4",
        "tune starter --search train.trainer=embedded,slim",
    ],
)
def test_a_misspelt_trainer_is_refused_with_a_suggestion_before_any_folder_is_made(state, tmp_path, words):
    done = appliance(*words.split(), check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "train.trainer = 'slim' is unknown. Did you mean 'slime'?" in done.stderr
    assert not (state / "runs").exists() and not (state / "tunes").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("plan", 2),
        ("up", 2),
        ("pilot", 2),
        ("doctor --full", 2),
        # A searched key could mend the recipe, so `tune` refuses each trial, and then has no result.
        ("tune --search train.groups=2,4", 1),
    ],
)
def test_a_warm_start_is_refused_for_an_agent_that_has_no_expert(state, tmp_path, command, status):
    recipe = coin_recipe(tmp_path, "some/model")
    done = appliance(*command.split(), recipe, "warm_start.demonstrations=2", check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert "Gold patches can be demonstrated for the agents" in done.stderr and "Traceback" not in done.stderr
    assert not (state / "runs").exists()


def test_a_plan_fits_the_machine_that_doctor_describes_and_changes_nothing(bwrap, tmp_path, monkeypatch):
    report = json.loads(appliance("doctor", "--json", check=False).stdout)
    assert set(report["machine"]) >= {"gpus", "cpus", "memory_gib", "disk_gib"}
    assert next(check for check in report["checks"] if check["name"] == "sandbox")["ok"]
    monkeypatch.setenv("APPLIANCE_HOME", str(tmp_path / "untouched"))
    for gpus, used in (([], []), ([{"name": "H100", "memory_gib": 80, "capability": "9.0"}], [0])):
        report["machine"]["gpus"] = gpus
        (tmp_path / "machine.json").write_text(json.dumps(report))
        plan = as_json("plan", "model.context=3000", "--machine", tmp_path / "machine.json")
        assert (plan["trainer"], plan["gpus"], plan["context"]) == ("embedded", {"train": used, "serve": used}, 3000)
        assert "appliance.trainers.embedded.worker" in plan["command"]
    assert not (tmp_path / "untouched").exists()


def test_tasks_are_shown_and_graded(bwrap, tmp_path):
    task = make_task(tmp_path)
    (shown,) = as_json("tasks", "show", task.file)
    assert (shown["id"], shown["image"], shown["fail_to_pass"]) == ("mean-1", None, ["test_maths.py::test_mean"])
    for patch, verdict in (("", (0, ["empty_patch"])), (task.patch, (1, []))):
        (tmp_path / "patch").write_text(patch, encoding="utf-8-sig")
        graded = as_json("tasks", "grade", task.file, "mean-1", "--patch", tmp_path / "patch")
        assert (graded["reward"], graded["flags"]) == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("cli.main", "torch transformers textual aiohttp pydantic"),
        ("cli.recipes tui.app supervisor.main", "torch transformers"),
        ("trainers.embedded.worker.service", "textual appliance.store"),
    ],
)
def test_each_process_loads_only_what_it_needs(modules, absent):
    code = "".join(f"import appliance.{name}\n" for name in modules.split()) + "import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not set(absent.split()) & set(loaded)


@pytest.mark.parametrize(("setting", "wanted"), [(None, [0, 1]), ("1,0", [1, 0]), ("GPU-b", [1]), ("0,-1,1", [0])])
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, wanted):
    assert visible_gpu_indices(setting, ["GPU-aaa", "GPU-bbb"]) == wanted
