import copy
import gc
import threading
import weakref
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft.tuners import lora
from transformers import AutoConfig, AutoModelForCausalLM

from appliance.errors import UserError
from appliance.trainers.embedded.worker import attention, checkpoints, export, models, tree_backward
from appliance.trainers.embedded.worker import logprobs as logprobs_module
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.loss import policy_loss
from appliance.trainers.embedded.worker.packing import pack_segments
from appliance.trainers.embedded.worker.settings import LossSettings
from appliance.trainers.embedded.worker.weights import merged_weights, sampling_weights
from appliance.trainers.protocol import Command, TrainSample
from tests.support.models import save_tiny_model
from tests.support.training import PROMPT, SEGMENTS, perturb, plain_logprobs, sample, segment, settings_for

pytestmark = pytest.mark.slow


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
    with cores.claim_share("optimizer"):
        learner.backward(learner.scorer.packs(SEGMENTS), {}, 7)
    wanted = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    assert max(each.abs().max() for each in wanted.values()) > 1e-3
    ours = {name: each.grad for name, each in learner.trainable.items() if each.grad is not None}
    torch.testing.assert_close(ours, wanted, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_gradients_match_plain_transformers(any_model, lora_rank):
    settings = settings_for(any_model, lora_rank=lora_rank, loss=LossSettings(temperature=0.8, kl=0.1))
    learner = perturb(Learner(settings))
    assert bool(learner.fallback_reason) == (any_model.name in ("mistral", "granite", "mamba", "qwen3_5_text"))
    learner.scorer.chunk_nodes, learner.scorer.kept_nodes = 6, 12
    check_gradients(learner, settings)


@pytest.mark.parametrize("recomputes_layers", [False, True])
@pytest.mark.parametrize(("chunk_nodes", "kept_nodes"), [(1, 0), (4, 0), (9, 100), (100, 0)])
def test_chunks_slices_and_recomputed_activations_change_no_gradient(
    tiny_model, monkeypatch, chunk_nodes, kept_nodes, recomputes_layers
):
    monkeypatch.setattr(logprobs_module, "_LOGITS_AT_ONCE", 2 * 49152)
    learner = perturb(Learner(settings := settings_for(tiny_model)))
    learner.scorer.chunk_nodes, learner.scorer.kept_nodes = chunk_nodes, kept_nodes
    learner.scorer.recomputes_layers = recomputes_layers
    check_gradients(learner, settings)
    assert learner.model.is_activation_checkpointing == recomputes_layers


@pytest.mark.parametrize("kept_nodes", [0, 100])
def test_no_pass_outlives_its_step_when_layers_are_recomputed(tiny_model, monkeypatch, kept_nodes):
    learner, passes, real_run = Learner(settings_for(tiny_model)), [], tree_backward._ChunkPass.run
    learner.scorer.chunk_nodes, learner.scorer.kept_nodes, learner.scorer.recomputes_layers = 6, kept_nodes, True

    def run(self, *arguments, **options):
        passes.append(weakref.ref(self))
        real_run(self, *arguments, **options)

    monkeypatch.setattr(tree_backward._ChunkPass, "run", run)
    learner.train(Command("train", 1, tuple(SEGMENTS), 5))
    gc.collect()
    assert passes and not any(each() for each in passes)


@pytest.mark.parametrize(("kept_nodes", "recomputes"), [(0, False), (100, False), (100, True)])
def test_lora_on_the_last_layer_backpropagates_no_further_and_is_exported(tiny_model, tmp_path, kept_nodes, recomputes):
    learner = perturb(Learner(settings := settings_for(tiny_model, tmp_path, lora_layers=1)))
    assert all(".layers.1." in name for name in learner.trainable)
    learner.scorer.chunk_nodes, learner.scorer.kept_nodes = 6, kept_nodes
    learner.scorer.recomputes_layers = recomputes
    traced = set()
    learner.model.model.layers[0].mlp.register_forward_hook(lambda *given: traced.add(given[-1].requires_grad))
    check_gradients(learner, settings)
    assert traced == {False}
    restored = export._load_checkpoint(tiny_model, checkpoints.save(learner, settings, 1))
    torch.testing.assert_close(merged_weights(restored), merged_weights(learner.model), check_device=False)


def test_a_model_that_shares_no_prefix_recomputes_a_long_segments_activations(real_model, tmp_path):
    learner = perturb(Learner(settings := settings_for(save_tiny_model(tmp_path, "mistral", real_model))))
    learner.scorer.kept_nodes = 0
    check_gradients(learner, settings)
    assert learner.model.is_activation_checkpointing


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_branches_in_two_lanes_add_up_to_the_same_gradient(tiny_model, monkeypatch, lora_rank):
    monkeypatch.setattr(cores, "_CORES", 2)
    settings = settings_for(tiny_model, lora_rank=lora_rank, loss=LossSettings(kl=0.1))
    learner, threads = perturb(Learner(settings)), {threading.get_ident()}
    learner.scorer.chunk_nodes = 5
    both_lanes = threading.Barrier(2, timeout=60)

    def meet_the_other_lane(*_):
        """Otherwise the first lane could take every branch before the second has begun."""
        if threading.get_ident() not in threads:
            both_lanes.wait()
        threads.add(threading.get_ident())

    learner.model.base_model.register_forward_hook(meet_the_other_lane)
    check_gradients(learner, settings)
    assert settings.device != "cpu" or len(threads - {threading.get_ident()}) == 2


def test_a_long_prompt_is_computed_once_for_its_group_and_few_activations_are_alive(tiny_model, monkeypatch):
    prompt = [100 + place % 997 for place in range(3000)]
    segments = [segment(0, n, n - 3.5, prompt, [n + 3] * 40, [9] * 60, [n + 3] * 41) for n in range(8)]
    learner, real_run = Learner(settings_for(tiny_model, context=4096)), tree_backward._ChunkPass.run
    learner.scorer.chunk_nodes, learner.scorer.kept_nodes = 256, 1024
    passes, alive, most_alive = Counter(), weakref.WeakKeyDictionary(), []

    def run(self, forward, with_gradients, keep_activations):
        passes[keep_activations] += len(self.chunk.trie)
        real_run(self, forward, with_gradients, keep_activations)
        if keep_activations:
            alive[self] = len(self.chunk.trie)
        most_alive.append(sum(alive.values()))

    monkeypatch.setattr(tree_backward._ChunkPass, "run", run)
    monkeypatch.setattr(cores, "_CORES", 1)
    metrics = learner.train(Command("train", 1, tuple(segments), 8))
    assert metrics["computed_tokens"] == passes[True] == 3000 + 8 * 140
    assert passes[False] < 3000 - 1024 + 256 and max(most_alive) <= 1024 + 2 * 256


@pytest.mark.parametrize(("millions", "kept_nodes"), [(135, 1280), (280, 640), (362, 512), (1700, 512)])
def test_on_a_cpu_a_larger_model_keeps_the_activations_of_fewer_tokens(tiny_model, monkeypatch, millions, kept_nodes):
    model = models.load_model(str(tiny_model), "cpu")
    monkeypatch.setattr(model, "num_parameters", lambda: millions * 10**6)
    assert logprobs_module.LogprobScorer(model, context=2048).kept_nodes == kept_nodes


def test_an_agent_that_rewrites_its_history_leaves_no_more_keys_in_memory_than_its_context(tiny_model, monkeypatch):
    """Each turn's long reply is a branch of its own, beside the short history that goes on."""
    history = list(range(100, 160))
    segments = [segment(0, 0, 1.0, history[:turn], [turn] * 12) for turn in range(1, 60)]
    learner, held, real_run = Learner(settings_for(tiny_model)), [], tree_backward._ChunkPass.run
    learner.scorer.chunk_nodes = 128

    def run(self, *arguments, **options):
        held.append(sum(next(iter(each.states.values()))[0].shape[2] for each in self.ancestors))
        real_run(self, *arguments, **options)

    monkeypatch.setattr(tree_backward._ChunkPass, "run", run)
    assert learner.train(Command("train", 1, tuple(segments), 1))["computed_tokens"] > 600
    assert 0 < max(held) <= len(history)


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=30), min_size=1, max_size=12), st.integers(1, 20))
def test_chunks_are_small_and_predict_each_trained_token_from_its_own_prefix(rows, limit):
    segments = [TrainSample(0, n, 1.0, row, [1] * len(row), [0.0] * len(row)) for n, row in enumerate(rows)]
    (pack,) = pack_segments(segments, limit)
    prefixes, sizes = {}, []

    def visit(chunk, before):
        assert chunk.start == len(before)
        sizes.append(len(chunk.trie))

        def up_to(node):
            return before + [chunk.trie.tokens[each] for each in chunk.trie.path(node)]

        prefixes.update(
            {place: up_to(node) for place, node in zip(chunk.target_indices, chunk.predicting_nodes, strict=True)}
        )
        for child in chunk.children:
            visit(child, up_to(child.parent_node))

    for chunk in pack.chunks:
        visit(chunk, [])
    wanted = [row[:end] for row in sorted(rows) for end in range(1, len(row))]
    assert [prefixes[place] for place in range(len(wanted))] == wanted
    assert max(sizes) <= limit and sum(sizes) == len(set(map(tuple, wanted)))


def test_a_model_that_makes_its_own_mask_keeps_its_own_attention(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = AutoConfig.for_model("doge", num_attention_heads=4, num_key_value_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert Learner(settings_for(tmp_path)).model.config._attn_implementation == "sdpa"


def test_the_real_models_logprobs_match_plain_transformers(real_model):
    learner = Learner(settings := settings_for(real_model))
    plain = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32).to(settings.device)
    (pack,) = learner.scorer.packs(SEGMENTS)
    assert learner.model.config._attn_implementation == attention.ATTENTION
    assert pack.size == 32 < sum(len(each.tokens) for each in SEGMENTS) / 3
    with torch.no_grad():
        in_order = sorted(SEGMENTS, key=lambda each: each.tokens)
        wanted = [plain_logprobs(plain, each.tokens)[[bool(kept) for kept in each.loss_mask[1:]]] for each in in_order]
        torch.testing.assert_close(learner.scorer.score(pack).logprobs, torch.cat(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "pulls"),
    [(1.25, 1, -1.25, True), (1.3, 1, -1.28, False), (0.5, 1, -0.5, True), (0.75, -1, 0.8, False), (2, -1, 2, True)],
)
def test_the_two_clipping_bounds(ratio, advantage, loss, pulls):
    logprobs, zero = torch.tensor([float(ratio)]).log().requires_grad_(), torch.zeros(1)
    losses, _ = policy_loss(logprobs, zero, zero, None, torch.tensor([advantage]), [1], LossSettings())
    losses.backward()
    assert (losses.item(), bool(logprobs.grad)) == (pytest.approx(loss), pulls)


def test_the_logprob_gap_is_split_by_turn(tiny_model):
    learner = Learner(settings_for(tiny_model))
    gap_of_turn = {0: 0.0, 1: 0.1, 3: 0.3, 16: 0.7}
    tokens = [*PROMPT, 7, 8, 9, 10]
    logprobs = [0.0, *plain_logprobs(learner.model, tokens).tolist()]
    replies = [(turn, start, start + 1) for start, turn in enumerate(gap_of_turn, len(PROMPT))]
    for turn, start, _ in replies:
        logprobs[start] -= gap_of_turn[turn]
    sampled = TrainSample(0, 0, 1.0, tokens, [0] * len(PROMPT) + [1] * 4, logprobs, replies)
    metrics = learner.train(Command("train", 1, (sampled,), 1))
    gaps = {name: gap for name, gap in metrics.items() if name.startswith("logprob_gap_")}
    expected = {"logprob_gap_turn_1": 0, "logprob_gap_turns_2_4": 0.2, "logprob_gap_turns_17_on": 0.7}
    assert gaps == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cap", [0.0, 2.0])
def test_a_step_of_several_updates_favours_what_won(tiny_model, cap):
    learner = Learner(settings_for(tiny_model, lr=1e-2, updates_per_step=4, loss=LossSettings(importance_cap=cap)))

    def chances():
        return [plain_logprobs(learner.model, [*PROMPT, token])[-1].item() for token in (7, 8)]

    won, lost = chances()
    pair = [(1.0, 7, won), (-1.0, 8, lost)]
    segments = [segment(g, 2 * g + t, a, PROMPT, [t], logprob=p) for g in range(3) for a, t, p in pair]
    metrics = learner.train(Command("train", 1, tuple(segments), 6))
    assert chances()[0] > won and chances()[1] < lost
    assert metrics["updates"] == 3 and metrics["clip_fraction"] > 0 and metrics["logprob_gap"] < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_learner_takes_the_same_next_step(tiny_model, tmp_path, lora_rank):
    settings = settings_for(tiny_model, tmp_path, lr=1e-2, lora_rank=lora_rank)
    first, second = Learner(settings), Learner(settings)
    for step in (1, 2, 3):
        first.train(Command("train", step, tuple(SEGMENTS), 5))
        checkpoints.save(first, settings, step)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000002", "step-00000003"]
    (tmp_path / "checkpoints/.step-00000004.partial").mkdir()
    assert checkpoints.restore(second, settings) == 3
    for learner in (first, second):
        learner.train(Command("train", 4, tuple(SEGMENTS), 5))
    torch.testing.assert_close(first.trainable, second.trainable)
    (tmp_path / "checkpoints/step-00000003/weights.safetensors").write_text("damaged")
    with pytest.raises(UserError, match="step-00000003 does not load"):
        checkpoints.restore(second, settings)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_export_is_a_plain_model_with_the_trained_weights(any_model, tmp_path, lora_rank):
    learner = perturb(Learner(settings := settings_for(any_model, tmp_path, lora_rank=lora_rank)))
    checkpoints.export(learner, settings)
    exported, found = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"] and (tmp_path / "model/tokenizer.json").exists()
    ours = plain_logprobs(learner.model, PROMPT).cpu()
    torch.testing.assert_close(plain_logprobs(exported, PROMPT), ours, atol=1e-4, rtol=0)


def test_no_state_leaks_between_the_samples_of_a_recurrent_model(real_model, tmp_path, monkeypatch):
    """Field case 21. Packing would be wrong for this model, and both guards know it."""
    learner = Learner(settings_for(save_tiny_model(tmp_path, "qwen3_5_text", real_model)))
    monkeypatch.setattr(models, "_config_obstacle", lambda *_: "")
    self_tested = logprobs_module.LogprobScorer(models.load_model(str(tmp_path), "cpu"), 256)
    assert "layers other than" in learner.fallback_reason and "off by" in self_tested.fallback_reason
    with torch.no_grad():
        together = torch.cat([learner.scorer.score(pack).logprobs for pack in learner.scorer.packs(SEGMENTS)])
        in_order = sorted(SEGMENTS, key=lambda each: each.tokens)
        alone = [plain_logprobs(learner.model, each.tokens)[torch.tensor(each.loss_mask[1:]) > 0] for each in in_order]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_samples_and_learns_nearly_as_float32(real_model, tmp_path, start_sampler, lora_rank):
    model = save_tiny_model(tmp_path, "qwen3", real_model)
    AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)
    exact, rough = (Learner(settings_for(model, lora_rank=lora_rank, bfloat16=each)) for each in (False, True))
    assert {each.dtype for each in rough.trainable.values()} == {torch.float32} and not rough.fallback_reason
    assert rough.model.get_input_embeddings().weight.dtype == (torch.bfloat16 if lora_rank else torch.float32)
    gradients = []
    for learner in (exact, rough):
        learner.backward(learner.scorer.packs(SEGMENTS), {}, 7)
        gradients.append(torch.cat([each.grad.flatten() for each in learner.trainable.values()]))
    assert torch.cosine_similarity(*gradients, 0) > 0.99 and not torch.equal(*gradients)
    sampler = start_sampler(settings_for(model, bfloat16=True))
    sampler.load(sampling_weights(rough.model, bfloat16=True), 1).result(60)
    # Timing and rounding decide which tokens are drawn, and about one in a thousand is further off than this.
    for each in sample(sampler, [[*PROMPT, 5], [*PROMPT, 6], PROMPT[:9]], temperature=0):
        wanted = plain_logprobs(exact.model, each.prompt + each.tokens)[-len(each.tokens) :]
        assert each.logprobs == pytest.approx(wanted.tolist(), abs=0.1)
    assert {each.dtype for each in merged_weights(rough.model).values()} == {torch.float32}
