import copy
import threading
from collections import Counter

import pytest
import torch
from peft.tuners import lora
from transformers import AutoConfig, AutoModelForCausalLM

from appliance.errors import UserError
from appliance.trainers.embedded import checkpoints, cores, pack_attention, scoring
from appliance.trainers.embedded.learner import Learner
from appliance.trainers.embedded.loss import token_losses
from appliance.trainers.embedded.packing import even_packs
from appliance.trainers.settings import LossSettings
from appliance.trainers.wire import Order, TrainedSegment
from tests.support.models import save_tiny_model
from tests.support.training import PROMPT, SEGMENTS, plain_logprobs, sample, segment, settings_for


def moved(learner):
    """LoRA starts as no change at all, which would hide mistakes."""
    for parameter in learner.trainable.values():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return learner


def plain_copy(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = torch.nn.Linear
        elif isinstance(module, lora.Linear):
            module.__class__ = lora.Linear
    return model


def check_gradients(learner, settings):
    plain, start = plain_copy(learner.model), AutoModelForCausalLM.from_pretrained(settings.model).to(settings.device)
    trained, loss, temperature = Counter(), 0, settings.loss.temperature
    for each in SEGMENTS:
        trained[each.episode] += sum(each.loss_mask)
    for each in SEGMENTS:
        logprobs = plain_logprobs(plain, each.tokens, temperature)
        gap = plain_logprobs(start, each.tokens, temperature).detach() - logprobs
        mask, sampled = torch.tensor([each.loss_mask[1:], each.logprobs[1:]], device=settings.device)
        weight = (logprobs.detach() - sampled).exp().clamp(max=2)
        losses = -each.advantage * weight * logprobs + settings.loss.kl * (gap.exp() - 1 - gap).clamp(max=10)
        loss = loss + (losses * mask).sum() / trained[each.episode] / 7
    loss.backward()
    with cores.working("optimizer"):
        learner.backward(learner.packed(SEGMENTS), {}, 7)
    wanted = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    assert max(each.abs().max() for each in wanted.values()) > 1e-3
    ours = {name: each.grad for name, each in learner.trainable.items() if each.grad is not None}
    torch.testing.assert_close(ours, wanted, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_gradients_match_plain_transformers(any_model, lora_rank, monkeypatch):
    monkeypatch.setattr(pack_attention, "_RUN_NODES", 7)
    settings = settings_for(any_model, lora_rank=lora_rank, loss=LossSettings(temperature=0.8, kl=0.1))
    learner = moved(Learner(settings))
    assert bool(learner.why_plain) == (any_model.name in ("mistral", "granite", "mamba", "qwen3_5_text"))
    check_gradients(learner, settings)


def test_slicing_logits_and_recomputing_activations_change_no_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 2 * 49152)
    learner = moved(Learner(settings := settings_for(tiny_model)))
    learner._pack_nodes, learner._kept_nodes = 28, 0
    check_gradients(learner, settings)
    assert learner.model.is_activation_checkpointing


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_packs_in_two_lanes_add_up_to_the_same_gradient(tiny_model, monkeypatch, lora_rank):
    monkeypatch.setattr(cores, "_CORES", 2)
    settings = settings_for(tiny_model, lora_rank=lora_rank, loss=LossSettings(kl=0.1))
    learner, threads, real = moved(Learner(settings)), set(), Learner.score
    learner._pack_nodes = max(len(each.tokens) for each in SEGMENTS)
    monkeypatch.setattr(Learner, "score", lambda *given: threads.add(threading.get_ident()) or real(*given))
    check_gradients(learner, settings)
    assert settings.device != "cpu" or (len(threads) == 2 and threading.get_ident() not in threads)


def test_a_group_is_split_evenly_between_the_lanes_unless_it_is_mostly_prompt():
    def sizes(prompt, replies):
        mask, rows = [0] * prompt + [1] * 51, [[0] * prompt + [n + 1] * 51 for n in range(replies)]
        segments = [TrainedSegment(0, n, 1.0, row, mask, [0.0] * len(row)) for n, row in enumerate(rows)]
        found = even_packs(segments, 576)
        assert sum(len(each.targets) for each in found) == 51 * replies
        return [len(each.trie) for each in found]

    assert sizes(100, 8) == [300, 300]
    assert sizes(100, 12) == [400, 400]
    assert sizes(100, 24) == [400] * 4
    assert sizes(400, 2) == [500]
    assert sizes(600, 3) == [650] * 3


def test_a_model_that_makes_its_own_mask_keeps_its_own_attention(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = AutoConfig.for_model("doge", num_attention_heads=4, num_key_value_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert Learner(settings_for(tmp_path)).model.config._attn_implementation == "sdpa"


def test_the_real_models_logprobs_match_plain_transformers(real_model):
    learner = Learner(settings := settings_for(real_model))
    plain = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32).to(settings.device)
    (pack,) = learner.packed(SEGMENTS)
    assert (learner.model.config._attn_implementation == pack_attention.ATTENTION) == (settings.device == "cpu")
    assert len(pack.trie) == 32 < sum(len(each.tokens) for each in SEGMENTS) / 3
    with torch.no_grad():
        in_order = sorted(SEGMENTS, key=lambda each: each.tokens)
        wanted = [plain_logprobs(plain, each.tokens)[[bool(kept) for kept in each.loss_mask[1:]]] for each in in_order]
        torch.testing.assert_close(learner.score(pack)[0], torch.cat(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "pulls"),
    [(1.25, 1, -1.25, True), (1.3, 1, -1.28, False), (0.5, 1, -0.5, True), (0.75, -1, 0.8, False), (2, -1, 2, True)],
)
def test_the_two_clipping_bounds(ratio, advantage, loss, pulls):
    logprobs, zero = torch.tensor([float(ratio)]).log().requires_grad_(), torch.zeros(1)
    losses, _ = token_losses(logprobs, zero, zero, None, torch.tensor([advantage]), [1], LossSettings())
    losses.backward()
    assert (losses.item(), bool(logprobs.grad)) == (pytest.approx(loss), pulls)


@pytest.mark.parametrize("cap", [0.0, 2.0])
def test_a_step_of_several_updates_favours_what_won(tiny_model, cap):
    learner = Learner(settings_for(tiny_model, lr=1e-2, updates_per_step=4, loss=LossSettings(importance_cap=cap)))

    def chances():
        return [plain_logprobs(learner.model, [*PROMPT, token])[-1].item() for token in (7, 8)]

    won, lost = chances()
    pair = [(1.0, 7, won), (-1.0, 8, lost)]
    segments = [segment(g, 2 * g + t, a, PROMPT, [t], logprob=p) for g in range(3) for a, t, p in pair]
    metrics = learner.train(Order("train", 1, tuple(segments), 6))
    assert chances()[0] > won and chances()[1] < lost
    assert metrics["updates"] == 3 and metrics["clip_fraction"] > 0 and metrics["logprob_gap"] < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_learner_takes_the_same_next_step(tiny_model, tmp_path, lora_rank):
    settings = settings_for(tiny_model, tmp_path, lr=1e-2, lora_rank=lora_rank)
    first, second = Learner(settings), Learner(settings)
    for step in (1, 2, 3):
        first.train(Order("train", step, tuple(SEGMENTS), 5))
        checkpoints.save(first, settings, step)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000002", "step-00000003"]
    (tmp_path / "checkpoints/.step-00000004.partial").mkdir()
    assert checkpoints.restore(second, settings) == 3
    for learner in (first, second):
        learner.train(Order("train", 4, tuple(SEGMENTS), 5))
    torch.testing.assert_close(first.trainable, second.trainable)
    (tmp_path / "checkpoints/step-00000003/weights.safetensors").write_text("damaged")
    with pytest.raises(UserError, match="step-00000003 does not load"):
        checkpoints.restore(second, settings)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_export_is_a_plain_model_with_the_trained_weights(any_model, tmp_path, lora_rank):
    learner = moved(Learner(settings := settings_for(any_model, tmp_path, lora_rank=lora_rank)))
    checkpoints.export(learner, settings)
    exported, found = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"] and (tmp_path / "model/tokenizer.json").exists()
    ours = plain_logprobs(learner.model, PROMPT).cpu()
    torch.testing.assert_close(plain_logprobs(exported, PROMPT), ours, atol=1e-4, rtol=0)


def test_no_state_leaks_between_the_samples_of_a_recurrent_model(real_model, tmp_path):
    """Field case 21. Packing would be wrong for this model, and both guards know it."""
    learner = Learner(settings_for(save_tiny_model(tmp_path, "qwen3_5_text", real_model)))
    assert "layers other than" in learner.why_plain and "off by" in scoring.why_packing_is_inexact(learner.model)
    with torch.no_grad():
        found = sorted(learner.packed(SEGMENTS), key=lambda pack: [*pack.trie.tokens, pack.targets[-1]])
        together = torch.cat([learner.score(pack)[0] for pack in found])
        in_order = sorted(SEGMENTS, key=lambda each: each.tokens)
        alone = [plain_logprobs(learner.model, each.tokens)[torch.tensor(each.loss_mask[1:]) > 0] for each in in_order]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_samples_and_learns_nearly_as_float32(real_model, tmp_path, start_sampler, lora_rank):
    model = save_tiny_model(tmp_path, "qwen3", real_model)
    AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)
    exact, rough = (Learner(settings_for(model, lora_rank=lora_rank, bfloat16=each)) for each in (False, True))
    assert {each.dtype for each in rough.trainable.values()} == {torch.float32} and not rough.why_plain
    assert rough.model.get_input_embeddings().weight.dtype == (torch.bfloat16 if lora_rank else torch.float32)
    gradients = []
    for learner in (exact, rough):
        learner.backward(learner.packed(SEGMENTS), {}, 7)
        gradients.append(torch.cat([each.grad.flatten() for each in learner.trainable.values()]))
    assert torch.cosine_similarity(*gradients, 0) > 0.99 and not torch.equal(*gradients)
    sampler = start_sampler(settings_for(model, bfloat16=True))
    sampler.load(rough.changed_weights(), 1).result(60)
    for each in sample(sampler, [PROMPT, PROMPT, PROMPT[:9]]):
        wanted = plain_logprobs(exact.model, each.prompt + each.tokens)[-len(each.tokens) :]
        assert each.logprobs == pytest.approx(wanted.tolist(), abs=0.1)
    assert {each.dtype for each in rough.merged_weights().values()} == {torch.float32}
