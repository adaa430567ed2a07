"""A new trainer takes one folder and one line. This adds both to a copy of the package, and trains with it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, coin_recipe

THE_LINE = '    "toy": "appliance.trainers.toy.backend:ToyBackend",\n'


@pytest.fixture
def appliance_with_toy(state, bwrap, tmp_path):
    """The `appliance` command of a checkout that has the toy trainer."""
    checkout = tmp_path / "checkout"
    for name in ("appliance", "recipes", "setup"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    shutil.copytree(Path(__file__).with_name("toy"), checkout / "appliance/trainers/toy")
    registry = checkout / "appliance/trainers/registry.py"
    registry.write_text(registry.read_text().replace("BACKENDS = {\n", "BACKENDS = {\n" + THE_LINE))

    def run(*words):
        command = [sys.executable, "-P", "-m", "appliance", *map(str, words)]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_a_third_trainer_trains_resumes_and_exports(appliance_with_toy, tiny_model, state, tmp_path):
    recipe = coin_recipe(tmp_path, tiny_model, tasks=2)
    settings = ["train.trainer=toy", "train.steps=1", "train.groups=1", "train.lr=1", "eval.enabled=false"]
    appliance_with_toy("up", recipe, "run.name=toy", *settings)
    appliance_with_toy("resume", "toy", "train.steps=2")

    status = json.loads(appliance_with_toy("status", "toy", "--json"))
    first, second = (step["metrics"]["logit"] for step in status["steps"])
    # The coin agent wins with the first token, and the second step began from the first one's checkpoint.
    assert 0 < first < second
    assert json.loads((state / "runs/toy/model/toy.json").read_text()) == {"logit": second}
    assert "Look at the model" in [step["title"] for step in status["setup"]]
    assert any("ignores the weights" in alert["message"] for alert in status["alerts"])
