"""Which weights `eval` scores, and that the embedded engine serves them."""

import shutil

import pytest
import torch

from appliance.errors import UserError
from appliance.evaluation.options import EvalOptions
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.trainers.checkpoints import chosen_step, find_checkpoint
from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from tests.support.commands import appliance, as_json, coin_recipe
from tests.trainers.export.runs import run_of, slime_checkpoint


def target_of(name, *words, **flags):
    options = EvalOptions(name, words, **flags)
    recipe, run = options.recipe_and_run()
    return options.target(recipe, run, print)


def test_the_best_checkpoint_is_scored_with_its_own_weights(state, bwrap, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "info")
    folder = run_of(tiny_model)
    folder.recipe.write_text(dump_recipe(load_recipe(str(coin_recipe(tmp_path, tiny_model)))))
    learner = Learner(settings := EmbeddedSettings(str(tiny_model), str(folder.path), "", lora_rank=0))
    # Every logit is then 0, which no untrained model gives.
    learner.trainable["model.norm.weight"].data.zero_()
    (folder.path / "best").mkdir()
    shutil.move(checkpoints.save(learner, settings, 3), folder.path / "best")
    slime_checkpoint(folder, 5)
    result = as_json("eval", "run", "--best", "eval.split=train", "eval.limit=2", "tasks.admission_runs=0")
    assert (result["model"], result["episodes"], result["unscored"]) == ("run:3", 4, 0)
    assert [each["same"] for each in result["overlap"]] == ["id"] * 2 and "also trained on" in str(result["notes"])
    with Reader(RunFolder(place := state / "evals" / result["name"])) as reader:
        (turn,) = reader.turns(1)
    assert turn.logprobs[0] == pytest.approx(-torch.tensor(learner.model.config.vocab_size).log().item(), abs=1e-4)
    assert list(turn.versions) == [3] and not (place / "model").exists()
    assert (place / "trainer.log").read_text().count("loading weights file") == 1


def test_which_weights_are_meant(state, tiny_model, tmp_path):
    folder = run_of(tiny_model)
    newest = slime_checkpoint(folder, 5)
    with pytest.raises(UserError, match="no best checkpoint"):
        chosen_step(folder, None, best=True)
    shutil.copytree(newest, best := folder.path / "best/step-00000002")
    assert (find_checkpoint(folder, None).path, find_checkpoint(folder, 2).path) == (newest, best)

    labels = [target_of(None), target_of(str(folder.path), best=True), target_of("run", step=0)]
    assert [each.label for each in labels] == ["run:5", "run:2", "run:0"]
    alone = target_of(None, f"model.name={tiny_model}", "eval.source=starter")
    assert (alone.weights, alone.identity, alone.run) == (tiny_model, labels[2].identity, None)
    (newest / "weights").write_text("After a resume, the same step has other weights.")
    assert target_of("run").identity != labels[0].identity


@pytest.mark.parametrize(
    ("name", "words", "options", "expected"),
    [
        ("runn", [], {}, "no run or recipe 'runn'. Did you mean 'run'"),
        ("starter", [], {"step": 1}, "no run 'starter'"),
        ("run", [], {"step": 1, "best": True}, "Give one of them"),
        ("run", ["model.name=a/b"], {"step": 0}, "model.name and --step"),
        ("run", [], {"endpoint": "http://127.0.0.1:1/v1"}, "go together"),
        ("run", ["model.thinking=false"], {"endpoint": "http://127.0.0.1:1/v1", "model": "m"}, "does not reach"),
        ("run", ["tasks.limit=3"], {}, "Use eval.limit"),
        (None, ["model.name=a/b"], {}, "Set eval.source"),
        (None, ["model.name=a/b", "tasks.source=starter", "tasks.include=a*"], {}, "does not apply"),
    ],
)
def test_mistakes_are_named(state, name, words, options, expected):
    run_of("a/model")
    with pytest.raises(UserError, match=expected):
        target_of(name, *words, **options)


@pytest.mark.slow
def test_export_takes_best_and_refuses_public_without_push(state):
    slime_checkpoint(run_of("a/model"), 1)
    for option, expected in (("--public", "Add --push"), ("--best", "no best checkpoint")):
        done = appliance("export", option, check=False)
        assert done.returncode == 2 and expected in done.stderr
