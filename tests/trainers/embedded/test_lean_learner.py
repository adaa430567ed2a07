"""A quantised base, rsLoRA, 8-bit Adam, logits in slices, and the weights that an engine and an export get."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from appliance.errors import UserError
from appliance.trainers.embedded.worker import checkpoints, export
from appliance.trainers.embedded.worker import logprobs as logprobs_module
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.lora import adapted_layers
from appliance.trainers.embedded.worker.settings import LossSettings
from appliance.trainers.embedded.worker.weights import changed_weights, sampling_weights, without_bias_in_bfloat16
from appliance.trainers.model.tensors import tensors_in
from appliance.trainers.protocol import Command
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.training import DEVICE, PROMPT, SEGMENTS, perturb, plain_logprobs, sample, settings_for

pytestmark = pytest.mark.slow
STEP = Command("train", 1, tuple(SEGMENTS), 5)
EXPORT_GAP = 1e-4 if DEVICE == "cpu" else 0.03
"""An export quantises the base on the CPU. A GPU rounds a few weights the other way, and a tiny model shows each."""


def logprobs_of(model):
    return plain_logprobs(model, PROMPT).detach().float().cpu()


def exported(learner, settings, folder):
    """The model that `appliance export` writes from the learner's checkpoint."""
    checkpoint = checkpoints.save(learner, settings, 1)
    folder.mkdir()
    original = Path(settings.model)
    export.export_checkpoint(original, checkpoint, folder)
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert tensors_in(folder).keys() == tensors_in(original).keys()
    return model


@pytest.mark.parametrize("quantize", ["int8", "fp8", "nf4"])
def test_the_sampler_and_the_export_compute_the_quantised_function(tiny_model, tmp_path, start_sampler, quantize):
    settings = settings_for(tiny_model, tmp_path, quantize=quantize, rslora=True, lora_layers=1, lr=1e-2)
    learner = Learner(settings)
    assert (logprobs_of(learner.model) - logprobs_of(Learner(settings_for(tiny_model)).model)).abs().max() > 5e-3
    assert learner.train(STEP)["grad_norm"] > 0
    learner.leave_device()
    learner.return_to_device()
    sampler = start_sampler(settings)
    sampler.load(sampling_weights(learner.model, bfloat16=False), 1).result(60)
    (reply,) = sample(sampler, [PROMPT])
    wanted = plain_logprobs(learner.model, PROMPT + reply.tokens)[-len(reply.tokens) :]
    assert reply.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
    model = exported(learner, settings, tmp_path / "out")
    torch.testing.assert_close(logprobs_of(model), logprobs_of(learner.model), atol=EXPORT_GAP, rtol=0)
    with pytest.raises(UserError, match="again would undo that training"):
        Learner(settings_for(tmp_path / "out", quantize=quantize))


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("quantize", ["int8", "fp8", "nf4"])
def test_gradients_pass_through_a_quantised_base_as_through_its_plain_weights(tiny_model, quantize, bfloat16):
    options = {"bfloat16": bfloat16, "loss": LossSettings(kl=0.1)}
    lean = perturb(Learner(settings_for(tiny_model, quantize=quantize, **options)))
    plain = Learner(settings_for(tiny_model, **options))
    layers = adapted_layers(plain.model)
    for name, weight in changed_weights(lean.model, with_adapter=False):
        layers.pop(name.removesuffix(".weight")).base_layer.weight.data.copy_(weight)
    assert not layers
    for name, weight in lean.trainable.items():
        plain.trainable[name].data.copy_(weight)
    gradients = []
    for learner in (lean, plain):
        learner.backward(learner.scorer.packs(SEGMENTS), {}, 7)
        gradients.append(torch.cat([each.grad.flatten() for each in learner.trainable.values()]))
    assert (gradients[0] - gradients[1]).norm() < (0.1 if bfloat16 else 1e-4) * gradients[1].norm()


def test_a_model_whose_layers_cannot_be_quantised_is_refused(real_model, tmp_path):
    with pytest.raises(UserError, match="Conv1D, which cannot be quantised"):
        Learner(settings_for(save_tiny_model(tmp_path, "gpt2", real_model), quantize="nf4"))


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 8)])
def test_rslora_scales_by_the_root_of_the_rank(tiny_model, rslora, scale):
    learner = Learner(settings_for(tiny_model, lora_rank=16, rslora=rslora))
    assert {layer.scaling["default"] for layer in adapted_layers(learner.model).values()} == {scale}


def test_8_bit_adam_keeps_bytes_and_resumes_exactly(tiny_model, tmp_path):
    settings = settings_for(tiny_model, tmp_path, lr=1e-2, lora_rank=0, optimizer="adamw_8bit")
    first, second = Learner(settings), Learner(settings)
    first.train(STEP)
    moments = first.optimizer.state[first.model.get_input_embeddings().weight]
    assert moments["state1"].dtype == moments["state2"].dtype == torch.uint8
    checkpoints.save(first, settings, 1)
    checkpoints.restore(second, settings)
    for learner in (first, second):
        learner.train(STEP)
    torch.testing.assert_close(first.trainable, second.trainable)


def test_a_small_update_survives_bfloat16():
    generator = torch.Generator().manual_seed(0)
    base = (0.02 * torch.randn(1024, 1024, generator=generator)).bfloat16().float()
    update = 2e-6 * torch.randn(1024, 1024, generator=generator)

    def share_kept(rounded):
        return float(((rounded.float() - base) * update).sum() / update.square().sum())

    (_, rounded), (_, again), (_, unchanged) = without_bias_in_bfloat16(
        [("a", base + update), ("a", base + update), ("b", base)]
    )
    assert share_kept((base + update).bfloat16()) < 0.2
    assert share_kept(rounded) == pytest.approx(1, abs=0.03)
    assert rounded.equal(again) and unchanged.float().equal(base)


def test_a_hybrid_model_makes_its_logits_in_slices(real_model, tmp_path, monkeypatch):
    monkeypatch.setattr(logprobs_module, "_LOGITS_AT_ONCE", 2 * 49152)
    learner, rows = Learner(settings_for(save_tiny_model(tmp_path, "qwen3_5_text", real_model))), []
    learner.train(STEP)
    learner.model.get_output_embeddings().register_forward_hook(lambda *call: rows.append(call[-1].shape[-2]))
    learner.train(STEP)
    assert max(rows) == 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"lora_rank": 0}, {"quantize": "nf4"}], ids=["full", "qlora"])
def test_each_shipped_family_takes_a_step_and_exports(real_model, tmp_path, family, options):
    model = save_tiny_model(tmp_path / "model", family, real_model, vocab_size=256)
    settings = settings_for(model, tmp_path, lr=1e-2, **options)
    learner = Learner(settings)
    before = logprobs_of(learner.model)
    learner.train(STEP)
    after = logprobs_of(learner.model)
    assert (after - before).abs().max() > 0.01
    written = exported(learner, settings, tmp_path / "out")
    torch.testing.assert_close(logprobs_of(written), after, atol=1e-4 if DEVICE == "cpu" else 1e-3, rtol=0)


@pytest.mark.parametrize(("quantize", "passes"), [("none", 1), ("int8", 2)])
def test_a_short_segment_is_recomputed_so_that_no_dequantised_weight_is_kept(tiny_model, quantize, passes):
    learner = Learner(settings_for(tiny_model, devices=["cpu"], quantize=quantize, whole_segments=True))
    (pack, *_) = learner.scorer.packs(SEGMENTS)
    learner.scorer.score(pack)
    calls = []
    learner.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    learner.scorer.score(pack, lambda _, logprobs: logprobs.sum())
    assert len(calls) == passes
