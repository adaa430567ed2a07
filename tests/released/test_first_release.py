"""What commit 9a425a3 left unfinished opens whole, and goes on. tests/gym/build shows the same of a gym.

These tests know only the command and its files, so that they hold however the package is arranged.
"""

import json

import numpy
import pytest
from safetensors.numpy import load_file

from tests.released.fixtures import (
    EVAL_COMMAND,
    HOME,
    MODEL,
    RUN,
    SFT_COMMAND,
    TASK_FILE,
    WORK,
    empty_work_folder,
    query,
    recorded,
    unpack,
)
from tests.support.commands import appliance, as_json

RUN_FOLDER = HOME / "runs" / RUN
RUN_LEARNING_RATE = 0.01
LORA_SCALE = 2


@pytest.fixture(autouse=True)
def released_work(state, bwrap, tiny_model, monkeypatch):
    with empty_work_folder():
        unpack(tiny_model)
        (HOME / "cache").symlink_to(state / "cache")
        monkeypatch.setenv("APPLIANCE_HOME", str(HOME))
        yield


def assert_holds(today, released, where="the output"):
    """Today's JSON has every value that the release printed. It may have more keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in today, f"{where} lacks {key}"
            assert_holds(today[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        assert len(today) == len(released), where
        for index, value in enumerate(released):
            assert_holds(today[index], value, f"{where}[{index}]")
    elif isinstance(released, float):
        assert today == pytest.approx(released, rel=1e-12), where
    else:
        assert today == released, where


def adapter_change(adapter_file):
    """Return what a LoRA adapter adds to one matrix of the model."""
    tensors = {name: value for name, value in load_file(adapter_file).items() if "layers.1.mlp.down_proj" in name}
    lora_a, lora_b = (tensors[name] for name in sorted(tensors))
    return LORA_SCALE * lora_b @ lora_a


def model_change(folder):
    """Return how the same matrix differs between a trained model and the base model."""
    name = "model.layers.1.mlp.down_proj.weight"
    (weights_file,) = folder.glob("*.safetensors")
    return load_file(weights_file)[name] - load_file(MODEL / "model.safetensors")[name]


def optimizer_steps(checkpoint):
    moments = load_file(checkpoint / "optimizer.safetensors")
    (count,) = {int(value) for name, value in moments.items() if name.endswith("/step")}
    return count


def test_a_task_file_is_read_as_before_and_its_fix_earns_the_reward(tmp_path):
    assert_holds(as_json("tasks", "show", TASK_FILE), recorded("tasks"))

    task = json.loads(TASK_FILE.read_text().splitlines()[0])
    patch = tmp_path / "fix.patch"
    patch.write_text(task["patch"])
    assert as_json("tasks", "grade", TASK_FILE, task["instance_id"], "--patch", patch)["reward"] == 1


def test_a_stopped_run_opens_whole():
    assert_holds(as_json("status", RUN), recorded("run_status"))
    assert_holds(as_json("episodes", RUN), recorded("run_episodes"))
    assert_holds(as_json("episodes", RUN, "--id", 1), recorded("run_episode"))
    assert_holds(as_json("compare", RUN), recorded("run_comparison"))


def test_the_best_checkpoint_of_a_stopped_run_exports():
    (best,) = RUN_FOLDER.glob("best/step-*")
    exported = as_json("export", RUN, "--best", "--out", WORK / "exported")
    assert exported["step"] == recorded("run_status")["best_step"]
    assert model_change(WORK / "exported") == pytest.approx(adapter_change(best / "weights.safetensors"), abs=1e-6)


def test_a_stopped_run_trains_on_from_its_checkpoint_and_keeps_its_history():
    before = recorded("run_status")
    next_step = before["step"] + 1
    old_checkpoint = max(RUN_FOLDER.glob("checkpoints/step-*"))
    old_weights = load_file(old_checkpoint / "weights.safetensors")
    old_optimizer_steps = optimizer_steps(old_checkpoint)
    used_episodes = f"""SELECT episodes.* FROM episodes JOIN groups ON groups.id = group_id
        WHERE state = 'used' AND NOT voided AND step <= {before["evals"][-1]["step"]} ORDER BY episodes.id"""
    old_episodes = query(RUN_FOLDER, used_episodes)
    waiting_groups = query(RUN_FOLDER, "SELECT id FROM groups WHERE state = 'ready' AND NOT voided ORDER BY id")
    assert waiting_groups

    try:
        appliance("resume", RUN, f"train.steps={next_step}", "--no-tui")
    finally:
        appliance("stop", RUN, check=False)

    after = as_json("status", RUN)
    assert (after["state"], after["step"]) == ("finished", next_step)
    assert_holds(after["steps"][:-1], before["steps"])
    assert_holds(after["evals"][: len(before["evals"])], before["evals"])
    assert query(RUN_FOLDER, used_episodes) == old_episodes

    # The groups that were waiting are trained, though the release did not record the recipe keys that are newer.
    trained_groups = f"SELECT id FROM groups WHERE kind = 'train' AND step = {next_step} AND NOT voided ORDER BY id"
    assert query(RUN_FOLDER, trained_groups) == waiting_groups

    # The earlier scores still count: they compare with the new one, and can be the best. The later wins a tie.
    comparison = as_json("compare", RUN)
    assert (comparison["a"]["name"], comparison["b"]["name"]) == (f"{RUN}:0", f"{RUN}:{next_step}")
    assert comparison["warnings"] == []
    best = max(after["evals"], key=lambda evaluation: (evaluation["solved"], evaluation["step"]))
    assert after["best_step"] == best["step"]

    # One step of Adam moves a weight by about the learning rate at most. A new start would lie further away.
    new_checkpoint = RUN_FOLDER / f"checkpoints/step-{next_step:08d}"
    new_weights = load_file(new_checkpoint / "weights.safetensors")
    largest_move = max(abs(new_weights[name] - old_weights[name]).max() for name in old_weights)
    assert largest_move < 1.5 * RUN_LEARNING_RATE
    assert optimizer_steps(new_checkpoint) >= old_optimizer_steps
    # By rare chance no group has mixed rewards, and then there is nothing to learn.
    if after["steps"][-1]["mixed_groups"]:
        assert largest_move > 0
        assert optimizer_steps(new_checkpoint) == old_optimizer_steps + 1


def test_an_interrupted_evaluation_opens_whole():
    (folder,) = HOME.glob("evals/*")
    assert_holds(as_json("status", folder), recorded("eval_status"))
    assert_holds(as_json("episodes", folder), recorded("eval_episodes"))
    assert_holds(as_json("compare", folder.name, RUN), recorded("eval_comparison"))


def test_an_interrupted_evaluation_plays_only_what_is_missing():
    (folder,) = HOME.glob("evals/*")
    scores = """SELECT episodes.id, task, rollout, reward FROM episodes JOIN groups ON groups.id = group_id
        WHERE reward IS NOT NULL ORDER BY episodes.id"""
    old_scores = query(folder, scores)
    assert 0 < len(old_scores) < 8

    result = as_json(*EVAL_COMMAND)

    assert result["folder"] == str(folder)
    new_scores = query(folder, scores)
    assert new_scores[: len(old_scores)] == old_scores
    played = sorted((task, sample) for _, task, sample, _ in new_scores)
    assert played == [(task, sample) for task in ("t4", "t5") for sample in range(4)]
    assert (result["episodes"], result["unscored"]) == (8, 0)
    assert result["solved"] == sum(reward for *_, reward in new_scores)


def test_an_interrupted_fine_tune_goes_on_from_its_checkpoint():
    (checkpoint,) = HOME.glob("finetunes/*/checkpoint-28")
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    old_change = adapter_change(checkpoint / "adapter_model.safetensors")

    done = appliance(*SFT_COMMAND, "--json")

    steps = [line for line in done.stderr.splitlines() if line.startswith("Step ")]
    assert steps[0].startswith("Step 29/40") and steps[-1].startswith("Step 40/40")
    tuned = json.loads(done.stdout)
    assert (tuned["examples"], tuned["left_out"], len(tuned["losses"])) == (8, {}, 40)
    assert tuned["losses"][:28] == [entry["loss"] for entry in history]

    # The learning rate has mostly decayed, so the model ends near the checkpoint, and far from the base model.
    distance = numpy.linalg.norm(model_change(WORK / "tuned") - old_change) / numpy.linalg.norm(old_change)
    assert 0.001 < distance < 0.6
