"""A resume that does not find the newest weights, on a real store and real folders."""

import os
import shutil
import subprocess

import pytest

from appliance.errors import UserError
from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.store.reader import Reader
from appliance.supervisor.launch import start_run
from appliance.supervisor.recovery import lost_step_notes, recover_checkpoint, set_aside_voided
from appliance.trainers.checkpoints import find_checkpoint, link_checkpoint, set_aside_damaged
from tests.support.evaluations import saved, weights_in
from tests.support.stores import add_trained, stored_run


@pytest.fixture
def run(state):
    """It has finished at step 5, and has the checkpoints of steps 4 and 5."""
    folder, store = stored_run()
    for step in range(1, 6):
        add_trained(store, step, Task(f"t{step}", ""))
    for step in (4, 5):
        saved(folder, store, step, f"step {step}".encode())
    shutil.copytree(folder.checkpoint(5), folder.path / "model")
    store.set(exported_step=5)
    return folder, store


def make_best(folder, step):
    link_checkpoint(folder.checkpoint(step), best := folder.path / "best" / folder.checkpoint(step).name)
    return best


@pytest.mark.parametrize("best", [None, "older", "damaged"])
def test_without_its_checkpoints_a_run_is_refused_and_stays_as_it_was(run, best):
    folder, _ = run
    if best:
        kept = make_best(folder, 4 if best == "older" else 5)
    if best == "damaged":
        os.truncate(kept / "optimizer.safetensors", 10)
    shutil.rmtree(folder.path / "checkpoints")
    recipe = folder.recipe.read_text()
    with pytest.raises(UserError, match=r"saved step 5, but .* has no checkpoint left") as refusal:
        start_run(folder, load_recipe("starter", ["train.steps=9"]))
    assert f"model.name={folder.path / 'model'}" in refusal.value.fix
    assert ("To go on from step 4" in refusal.value.fix) == (best == "older")
    with Reader(folder) as reader:
        assert (reader.run().step, folder.recipe.read_text(), bool(folder.best())) == (5, recipe, bool(best))


def test_checkpoints_that_were_emptied_do_not_start_the_run_again(run):
    folder, _ = run
    for path in folder.path.glob("checkpoints/*/*"):
        path.unlink()
    assert len(list(set_aside_damaged(folder))) == 2
    with pytest.raises(UserError, match="no checkpoint left"):
        recover_checkpoint(folder)


def test_the_best_checkpoint_stands_in_for_the_newest_if_it_is_that_step(run):
    folder, store = run
    make_best(folder, 5)
    shutil.rmtree(folder.path / "checkpoints")
    (note,) = recover_checkpoint(folder)
    assert "goes on from" in note and list(map(weights_in, folder.checkpoints())) == [b"step 5"]
    assert (
        set_aside_voided(folder, store, 5) == lost_step_notes(store, 5) == [] and weights_in(folder.best()) == b"step 5"
    )


def test_weights_of_voided_steps_leave_their_places_and_are_kept(run):
    folder, store = run
    for _ in range(2):
        make_best(folder, 5)
        notes = set_aside_voided(folder, store, 4)
    shutil.rmtree(folder.checkpoint(5))
    assert recover_checkpoint(folder) == [] and "voided-step-00000005.2" in notes[0]
    kept = ("checkpoints/voided-step-00000005", "checkpoints/voided-step-00000005.2", "voided-model-step-00000005")
    assert [weights_in(folder.path / name) for name in kept] == [b"step 5"] * 3
    with Reader(folder) as reader:
        assert (reader.run().best_step, reader.run().model, find_checkpoint(folder, None).step) == (None, None, 4)
    assert "reached step 5, but its newest checkpoint is of step 4" in lost_step_notes(store, 4)[0]


def test_a_run_that_never_saved_begins_again_and_says_so(state):
    folder, store = stored_run()
    add_trained(store, 1, Task("t", ""))
    assert recover_checkpoint(folder) == []
    assert lost_step_notes(store, 0) == [
        "The run had reached step 1, but it has no checkpoint. It trains again from step 1."
    ]


@pytest.mark.parametrize("gone", ["checkpoints", "model"])
def test_weights_without_their_store_are_never_trained_over(run, gone):
    folder, store = run
    store.close()
    folder.store.unlink()
    shutil.rmtree(folder.path / gone)
    with pytest.raises(UserError, match=r"has no run\.sqlite, but it holds a run's weights"):
        start_run(folder, load_recipe("starter"))
    assert not folder.store.exists()


def test_if_only_the_best_is_whole_the_refusal_has_a_command_that_puts_it_back(run):
    folder, _ = run
    shutil.copytree(folder.checkpoint(4), folder.path / "best/step-00000004")
    for step in (4, 5):
        os.truncate(folder.checkpoint(step) / "optimizer.safetensors", 10)
    assert len(list(set_aside_damaged(folder))) == 2
    with pytest.raises(UserError) as refusal:
        recover_checkpoint(folder)
    subprocess.run(refusal.value.fix.split("`")[1], shell=True, check=True)
    assert recover_checkpoint(folder) == [] and list(map(weights_in, folder.checkpoints())) == [b"step 4"]


def test_an_older_copy_of_the_store_is_named_as_one(run):
    assert lost_step_notes(run[1], 8) == ["The store is older than the checkpoint, so the history lacks steps 6 to 8."]
