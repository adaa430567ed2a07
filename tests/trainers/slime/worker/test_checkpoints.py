import pytest

from appliance.errors import InfraError, UserError
from appliance.trainers.slime.worker.checkpoints import CheckpointFolder, SlimeCheckpoint, staging_folder


def at(step, iteration=None):
    return SlimeCheckpoint(step, step if iteration is None else iteration, [-1.0], {"tensor_parallel": 2})


def megatron(run, iteration, files=("__0_0.distcp", "common.pt", ".metadata")):
    def write():
        (folder := staging_folder(run) / f"iter_{iteration:07d}").mkdir(parents=True)
        for name in files:
            (folder / name).write_text("weights")
        (staging_folder(run) / "latest_checkpointed_iteration.txt").write_text(str(iteration))

    return write


def never():
    raise AssertionError("Megatron was asked to save.")


def test_only_the_newest_are_kept_and_no_weights_are_saved_twice_or_untrained(tmp_path):
    checkpoints = CheckpointFolder(tmp_path, keep=2)
    checkpoints.save(at(1, 0), never)
    assert checkpoints.newest() == at(1, 0)
    checkpoints.save(at(2), megatron(tmp_path, 2))
    for step in (2, 3, 4):
        checkpoints.save(at(step, 2), never)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000003", "step-00000004"]
    assert (checkpoints.path(checkpoints.newest()) / "iter_0000002/__0_0.distcp").read_text() == "weights"


def test_a_save_that_breaks_off_leaves_the_last_checkpoint_in_charge(tmp_path):
    checkpoints = CheckpointFolder(tmp_path, keep=1)
    checkpoints.save(at(1), megatron(tmp_path, 1))
    with pytest.raises(InfraError, match="metadata is missing"):
        checkpoints.save(at(2), megatron(tmp_path, 2, files=["__0_0.distcp"]))
    assert checkpoints.newest() == at(1)
    checkpoints.save(at(2), megatron(tmp_path, 2))
    assert checkpoints.newest() == at(2)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("latest_checkpointed_iteration.txt", None, "is missing"),
        ("latest_checkpointed_iteration.txt", "", "another step"),
        ("iter_0000001/__0_0.distcp", "wei", "changed in size"),
        ("checkpoint.json", "[", "does not load"),
        ("checkpoint.json", '{"format": 2}', "newer release"),
        ("checkpoint.json", '{"format": 1, "step": 1}', "written by the trainer embedded"),
    ],
)
def test_a_damaged_checkpoint_is_refused_where_slime_would_start_afresh(tmp_path, name, text, cause):
    checkpoints = CheckpointFolder(tmp_path, keep=1)
    checkpoints.save(at(1), megatron(tmp_path, 1))
    path = checkpoints.path(at(1)) / name
    if text is None:
        path.unlink()
    else:
        path.write_text(text)
    with pytest.raises(UserError, match=cause):
        checkpoints.newest()
