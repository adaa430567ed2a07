import json
import subprocess
import sys

import pytest

from tests.support.commands import COIN_AGENT, ROOT, appliance, coin_recipe
from tests.support.machines import own_network

pytestmark = pytest.mark.usefixtures("state", "bwrap")


def test_a_run_trains_on_two_workers_and_outlives_one(tiny_model, tmp_path):
    words = [coin_recipe(tmp_path, tiny_model), "train.steps=6", "train.groups=4", "eval.enabled=false"]
    # Half of the episodes are still to be played at the kill, and each lasts long enough to be seen.
    words.append("train.max_staleness=0")
    (tmp_path / "coin.py").write_text(f"{COIN_AGENT}        await attempt.sandbox.run('sleep 1')\n")
    done = subprocess.run(
        [sys.executable, "-m", "tests.sandbox.remote.lost_worker", *words], cwd=ROOT, capture_output=True
    )
    assert not done.returncode, done.stderr.decode()
    found = json.loads(done.stdout)
    assert found["state"] == "finished", found
    assert len(found["episodes"]) == 6 and len(set(found["episodes"])) == 1
    assert found["repositories"][0] == 0 and all(found["repositories"][1:])
    assert sum("with bubblewrap" in text for text in found["alerts"]) == 2
    assert sum("was lost" in text for text in found["alerts"]) == 1
    assert all("was lost" in text or "sandbox ended" in text for text in found["infra_errors"])


@pytest.mark.parametrize("mode", ["token", "disabled"])
def test_nodes_that_ask_for_no_token_are_refused(mode, monkeypatch):
    command = [*own_network(), sys.executable, "-m", "tests.sandbox.remote.open_cluster", mode]
    # Ray reads this when it is imported.
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    found = ("accepted" in done.stderr, "asks for no token" in done.stdout)
    assert found == (mode == "token", mode != "token"), done.stderr


def test_a_python_that_does_not_exist_is_named(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("APPLIANCE_RAY_PYTHON", "/nowhere/python")
    done = appliance("up", coin_recipe(tmp_path, tiny_model), "cluster.address=auto", "--no-tui", check=False)
    assert done.returncode == 2 and "/nowhere/python is not a program" in done.stderr
