import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from appliance.errors import InfraError, UserError
from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from tests.support.commands import as_json
from tests.support.models import ARCHITECTURES
from tests.trainers.export.runs import rewrite, run_of, save_qwen3_5, slime_checkpoint, weights

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[5, 9, 14, 7, 21, 11]])


def trained(model, folder, lora_rank):
    settings = EmbeddedSettings(str(model), str(folder), "", lora_rank=lora_rank)
    learner = Learner(settings)
    for parameter in learner.trainable.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return learner, settings


def assert_is_the_trained_model(exported, original, learner, kind=AutoModelForCausalLM):
    old, new = weights(original), weights(exported)
    assert {name: each.shape for name, each in new.items()} == {name: each.shape for name, each in old.items()}
    loaded, found = kind.from_pretrained(exported, output_loading_info=True)
    assert not found["missing_keys"]
    wanted = learner.model(input_ids=TOKENS, use_cache=False).logits
    torch.testing.assert_close(loaded(input_ids=TOKENS, use_cache=False).logits, wanted, atol=1e-4, rtol=0)
    assert not torch.allclose(kind.from_pretrained(original)(input_ids=TOKENS).logits.float(), wanted, atol=0.05)


def save_small(folder, architecture):
    config = AutoConfig.for_model(architecture, vocab_size=64, **ARCHITECTURES[architecture])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("experts", "lora_rank"), [(False, 0), (False, 4), (True, 0), (True, 4)])
def test_qwen3_5_keeps_its_names_its_vision_tower_and_its_processor(tmp_path, experts, lora_rank):
    original = save_qwen3_5(tmp_path / "original", experts)
    (original / "notes.txt").write_text("Not part of the model.")
    learner, settings = trained(original, tmp_path, lora_rank)
    checkpoints.export(learner, settings)
    assert_is_the_trained_model(tmp_path / "model", original, learner, AutoModelForImageTextToText)
    old, new = weights(original), weights(tmp_path / "model")
    untrained = [name for name in old if name.startswith(("model.visual.", "mtp."))]
    assert len(untrained) > 10 and all(torch.equal(old[name], new[name]) for name in untrained)
    files = [{path.name for path in each.iterdir()} for each in (original, tmp_path / "model")]
    assert files[1] == files[0] - {"notes.txt"}


def test_a_tied_head_that_the_original_stores_is_the_trained_one(tmp_path):
    original = save_small(tmp_path / "original", "llama")
    rewrite(original, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    learner, settings = trained(original, tmp_path, 0)
    checkpoints.export(learner, settings)
    assert torch.equal(weights(tmp_path / "model")["lm_head.weight"], learner.model.get_input_embeddings().weight)


def test_an_original_without_the_prefix_keeps_its_names(tmp_path):
    original = save_small(tmp_path / "original", "gpt2")
    rewrite(original, lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()})
    learner, settings = trained(original, tmp_path, 4)
    checkpoints.export(learner, settings)
    assert_is_the_trained_model(tmp_path / "model", original, learner)


def test_weights_that_are_not_finite_do_not_replace_the_last_model(tmp_path):
    learner, settings = trained(save_small(tmp_path / "original", "llama"), tmp_path, 0)
    checkpoints.export(learner, settings)
    learner.trainable["model.norm.weight"].data[3] = torch.nan
    with pytest.raises(InfraError, match=r"model\.norm\.weight has values that are not finite"):
        checkpoints.export(learner, settings)
    assert weights(tmp_path / "model")["model.norm.weight"].isfinite().all()


def test_the_command_exports_an_earlier_step(state, tmp_path):
    original = save_qwen3_5(tmp_path / "original")
    folder = run_of(original)
    learner, settings = trained(original, folder.path, 4)
    checkpoints.save(learner, settings, 1)
    checkpoints.save(*trained(original, folder.path, 2), 2)
    said = as_json("export", "--step", 1, "--out", tmp_path / "my model")
    assert said == {"run": "run", "step": 1, "trainer": "embedded", "folder": str(tmp_path / "my model"), "url": None}
    assert_is_the_trained_model(tmp_path / "my model", original, learner, AutoModelForImageTextToText)
    assert json.loads((tmp_path / "my model/config.json").read_text())["text_config"]["dtype"] == "float32"


def test_the_embedded_trainer_refuses_a_checkpoint_of_slime(state, tmp_path):
    folder = run_of(original := save_small(tmp_path / "original", "llama"))
    slime_checkpoint(folder, 3, 3)
    with pytest.raises(UserError, match="written by the trainer slime"):
        checkpoints.restore(*trained(original, folder.path, 0))
