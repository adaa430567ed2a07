"""A run knows the model that it builds on by its content."""

import os
import shutil

import pytest

from appliance.errors import UserError
from appliance.evaluation.target import checkpoint_target, model_target
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import ModelConfig
from appliance.records import Task
from appliance.store.base_model import model_digests, record_base_model, recorded_digests
from appliance.store.folder import RunFolder
from appliance.store.warm_start import WarmStartFolder
from appliance.supervisor.launch import refuse_unfit_resume, start_run
from appliance.tasks.held_out import tasks_behind
from appliance.trainers.export import export_checkpoint, original_model
from appliance.utils import hashing
from tests.support.evaluations import safetensors, saved
from tests.support.stores import add_trained, stored_run


@pytest.fixture
def model(tmp_path, monkeypatch):
    # Its files are cached as those of a real model are.
    monkeypatch.setattr(hashing, "_WORTH_CACHING", 0)
    monkeypatch.setattr(hashing, "_SETTLED_SECONDS", 0)
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    for shard in (1, 2):
        (folder / f"model-{shard}.safetensors").write_bytes(safetensors(bytes(5000)))
    return folder


@pytest.fixture
def run(state, model):
    folder, store = stored_run("run", f"model.name={model}")
    store.set(model_folder=str(model), sampled_with="the recipe")
    assert record_base_model(store, folder, model, model_digests(model)) == []
    return folder, store


def train(folder, store):
    add_trained(store, 1, Task("t", ""))
    saved(folder, store, 1)


def one_byte_with_the_same_size_and_time(model):
    before = (shard := model / "model-2.safetensors").stat()
    while shard.stat().st_ctime_ns == before.st_ctime_ns:
        shard.write_bytes(safetensors(bytes(2500) + b"\1" + bytes(2499)))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def a_file_that_loaders_prefer(model):
    (model / "model.safetensors").write_bytes(safetensors(b"new"))


def a_link_to_another_model(model):
    other = shutil.copytree(model, model.with_name("other"))
    (other / "model-1.safetensors").write_bytes(safetensors(b"other"))
    shutil.rmtree(model)
    model.symlink_to(other)


@pytest.mark.parametrize(
    "change", [one_byte_with_the_same_size_and_time, a_file_that_loaders_prefer, a_link_to_another_model]
)
def test_other_weights_in_the_same_folder_are_refused_everywhere(run, model, change, tmp_path):
    folder, store = run
    train(folder, store)
    change(model)
    for use in (
        lambda: start_run(folder, load_recipe(str(folder.recipe))),
        lambda: record_base_model(store, folder, model, model_digests(model)),
        lambda: export_checkpoint(folder, None, tmp_path / "out", print),
        lambda: checkpoint_target(folder, 0),
    ):
        with pytest.raises(UserError, match="holds other weights than the run run began with"):
            use()
    assert not (tmp_path / "out").exists()


def test_the_same_weights_may_be_copied_anew_and_another_file_may_change_aloud(run, model):
    folder, store = run
    train(folder, store)
    shutil.copytree(model.rename(model.with_name("old")), model, copy_function=shutil.copy)
    (model / "config.json").write_text('{"max_position_embeddings": 9}')
    (note,) = record_base_model(store, folder, model, model_digests(model))
    assert note.endswith(": config.json.") and original_model(folder) == model


def test_before_any_result_the_weights_may_change_and_waiting_groups_are_given_up(run, model):
    folder, store = run
    a_file_that_loaders_prefer(model)
    assert record_base_model(store, folder, model, model_digests(model)) and store.get("sampled_with") is None


def test_a_run_of_the_first_release_takes_the_weights_that_it_finds(run, model):
    folder, store = run
    train(folder, store)
    store.set(model_digests=None)
    assert original_model(folder) == model and record_base_model(store, folder, model, model_digests(model)) == []
    a_file_that_loaders_prefer(model)
    with pytest.raises(UserError, match="other weights"):
        original_model(folder)


def test_the_same_weights_may_move_to_another_folder(run, model):
    folder, store = run
    train(folder, store)
    moved = model.rename(model.with_name("moved"))
    recipe = load_recipe("starter", [f"model.name={moved}"])
    refuse_unfit_resume(folder, recipe)
    a_file_that_loaders_prefer(moved)
    with pytest.raises(UserError, match="moved holds other weights"):
        refuse_unfit_resume(folder, recipe)


def test_a_warm_model_moves_with_its_run_and_is_scored_as_that_runs(run, model):
    folder, store = run
    shutil.copytree(model, WarmStartFolder(folder).model)
    store.set(model_folder=str(WarmStartFolder(folder).model))
    store.close()
    renamed = RunFolder(folder.path.rename(folder.path.with_name("renamed")))
    assert original_model(renamed) == WarmStartFolder(renamed).model
    assert model_target(ModelConfig(name=str(original_model(renamed))), print).run == renamed
    assert model_target(ModelConfig(name=str(model)), print).run is None


def test_a_model_in_a_runs_folder_has_that_runs_tasks_behind_it(run, model):
    folder, store = run
    train(folder, store)
    assert [task.id for task in tasks_behind(ModelConfig(name=str(folder.path / "exports/step-00000001")))] == ["t"]
    assert tasks_behind(ModelConfig(name=str(model))) == []


def test_a_damaged_store_does_not_keep_the_checkpoints_from_their_base_model(run, model):
    folder, store = run
    store.close()
    folder.store.write_bytes(b"no database" * 100)
    assert original_model(folder) == model and recorded_digests(folder) == {}
