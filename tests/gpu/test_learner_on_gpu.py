"""The embedded trainer in bfloat16: on CUDA in the shapes of the shipped models, and on the CPU at toy size.

`python -m pytest tests/gpu` needs only torch, transformers, PEFT, aiohttp and pytest.
"""

import gc
import itertools
import random
import shutil
import sys
import threading
import time
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from appliance.trainers.embedded.plan.learner_memory import LearnerMemory
from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.sampler import GenerationRequest, Sampler
from appliance.trainers.embedded.worker.settings import LossSettings
from appliance.trainers.embedded.worker.weights import sampling_weights
from appliance.trainers.protocol import Command
from tests.gpu import plain_nvml, shapes
from tests.support.training import PROMPT, SEGMENTS, plain_logprobs, segment, settings_for

pytestmark = pytest.mark.slow
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_cuda)]
MEAN_GAP = 0.06
"""What bfloat16 may move a logprob by, on average."""
MEAN_GAP_WITH_EXPERTS = 0.15
"""A random router scores its experts nearly alike, so rounding often changes its choice."""
STEP = Command("train", 1, tuple(SEGMENTS), 5)


@pytest.fixture(autouse=True)
def empty_gpu():
    yield
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=list(shapes.ONE_LAYER_OF_EACH_KIND))
def model(request, device, tmp_path_factory):
    family = request.param
    settings = shapes.toy_settings(family) if device == "cpu" else shapes.shipped_settings(family)
    yield (folder := shapes.save_random_model(family, settings, device, tmp_path_factory.mktemp(family)))
    shutil.rmtree(folder)


def settings_on(device, model, folder="", **options):
    return settings_for(model, folder, devices=[device], bfloat16=True, **options)


def long_group():
    """Three episodes with one prompt, in the order of the learner's packs. They outgrow gpt-oss's window."""
    generator = random.Random(0)
    prompt = generator.choices(range(256), k=150)
    replies = [[episode, *generator.choices(range(256), k=length)] for episode, length in enumerate([200, 40, 50])]
    return [segment(0, episode, 1.0, prompt, reply) for episode, reply in enumerate(replies)]


def trained_logprobs(model, segments):
    return torch.cat([plain_logprobs(model, each.tokens)[-sum(each.loss_mask) :] for each in segments]).cpu()


def flat_gradient(weights):
    return torch.cat([each.grad.flatten() for each in weights.values() if each.grad is not None])


def test_logprobs_and_gradients_are_those_of_plain_transformers(device, model):
    """Rounding changes which experts a token gets, so the measure is how far plain bfloat16 is from float32."""
    segments = long_group()
    learner = Learner(settings_on(device, model, context=512))
    learner.scorer.chunk_nodes = 128
    packs = learner.scorer.packs(segments)
    ours = torch.cat([learner.scorer.score(pack, lambda _, logprobs: logprobs.sum()).logprobs for pack in packs])
    our_gradient = flat_gradient(learner.trainable)
    load = AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        exact = trained_logprobs(load(model, dtype=torch.float32), segments)
        plain = trained_logprobs(load(model, dtype=torch.bfloat16).to(device), segments)
    our_gap, plain_gap = ((each.cpu() - exact).abs().mean() for each in (ours, plain))
    print(f"{model.name}: {our_gap:.3f} nats from float32, and plain transformers {plain_gap:.3f}")
    assert our_gap < 1.5 * plain_gap

    learner.optimizer.zero_grad()
    trained_logprobs(learner.model, segments).sum().backward()
    assert torch.cosine_similarity(our_gradient, flat_gradient(learner.trainable), 0) > 0.98


def test_a_resumed_learner_takes_the_same_step_also_after_a_turn_off_the_device(device, model, tmp_path):
    settings = settings_on(device, model, tmp_path, lr=1e-4, loss=LossSettings(kl=0.01))
    learner = Learner(settings)
    learner.train(STEP)
    checkpoints.save(learner, settings, 1)

    def next_update():
        before = torch.cat([each.detach().flatten() for each in learner.trainable.values()])
        learner.train(STEP)
        return torch.cat([each.detach().flatten() for each in learner.trainable.values()]) - before

    wanted = next_update()
    learner.optimizer.state.clear()
    assert checkpoints.restore(learner, settings) == 1
    learner.leave_device()
    learner.return_to_device()
    assert (next_update() - wanted).norm() < 0.1 * wanted.norm()


def test_the_sampler_computes_what_the_learner_does(device, model):
    settings = settings_on(device, model, lr=1e-3)
    learner, sampler, stopping = Learner(settings), Sampler(settings), threading.Event()
    learner.train(STEP)
    (serving := threading.Thread(target=sampler.serve, args=[stopping])).start()
    try:
        sampler.load(sampling_weights(learner.model, bfloat16=True), 1).result(120)
        replies = [GenerationRequest(prompt, 24) for prompt in (PROMPT, PROMPT, PROMPT[:9])]
        # They join one batch together, so that the tokens drawn do not depend on when each arrives.
        sampler._run_between_batches(lambda: sampler._waiting.extend(replies))
        for each in replies:
            each.done.result(120)
    finally:
        stopping.set()
        serving.join()
    with torch.no_grad():
        wanted = [plain_logprobs(learner.model, each.prompt + each.tokens)[-len(each.tokens) :] for each in replies]
    sampled = torch.tensor([each.logprobs for each in replies])
    has_experts = any("experts" in name for name, _ in learner.model.named_modules())
    assert (sampled - torch.stack(wanted).cpu()).abs().mean() < (MEAN_GAP_WITH_EXPERTS if has_experts else MEAN_GAP)


@pytest.mark.parametrize("lora_rank", [0, 16])
def test_nemotron_scores_its_experts_in_float32(device, lora_rank, tmp_path):
    model = shapes.save_random_model("nemotron_h", shapes.toy_settings("nemotron_h"), device, tmp_path / "model")
    learner = Learner(settings_on(device, model, lora_rank=lora_rank))
    [router] = [module for module in learner.model.modules() if hasattr(module, "e_score_correction_bias")]
    calls = []
    router.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs[0], outputs[0])))
    learner.scorer.score(learner.scorer.packs(SEGMENTS)[0], lambda _, logprobs: logprobs.sum())
    hidden_states, scores = calls[-1]
    torch.testing.assert_close(scores, hidden_states.flatten(0, -2).float() @ router.weight.float().T)


@needs_cuda
def test_gpt_oss_trains_on_many_lengths_without_holding_the_square_of_one(tmp_path):
    model = shapes.save_random_model("gpt_oss", shapes.shipped_settings("gpt_oss"), "cuda:0", tmp_path / "model")
    learner = Learner(settings_on("cuda:0", model, context=16_384, loss=LossSettings(kl=0.01)))
    torch.cuda.reset_peak_memory_stats()
    for length in (50, 128, 129, 1024, 1025, 5000, 16_384):
        tokens = random.Random(length).choices(range(20_000), k=length)
        assert learner.train(Command("train", 1, (segment(0, 0, 1.0, tokens[:9], tokens[9:]),), 1))["grad_norm"] > 0
    # One layer's scores would take 32 GiB.
    assert torch.cuda.max_memory_allocated() < 16 << 30
    shutil.rmtree(model)


@pytest.mark.parametrize("family", shapes.WHOLE)
def test_memory_and_speed_at_full_length(device, family, tmp_path):
    on_gpu = device != "cpu"
    model_settings = shapes.shipped_settings(family, whole=True) if on_gpu else shapes.toy_settings(family)
    model = shapes.save_random_model(family, model_settings, device, tmp_path / "model")
    is_hybrid = family != "qwen3"
    # A run installs flash-linear-attention. Without it a long episode takes minutes, and more than the estimate.
    has_kernels = not is_hybrid or find_spec("fla")
    context = (16_384 if has_kernels else 2048) if on_gpu else 128
    tokens = random.Random(0).choices(range(model_settings["vocab_size"]), k=context)
    episode = Command("train", 1, (segment(0, 0, 1.0, tokens[: context // 2], tokens[context // 2 :]),), 1)
    quantizations = ["none", "nf4"] if find_spec("bitsandbytes") else ["none"]
    for quantize, shares in itertools.product(quantizations, [False] if is_hybrid else [False, True]):
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        learner = Learner(settings_on(device, model, context=context, quantize=quantize, whole_segments=not shares))
        learner.train(episode)
        began = time.perf_counter()
        metrics = learner.train(episode)
        speed = context / (time.perf_counter() - began)
        del learner
        train = SimpleNamespace(lora_rank=16, quantize=quantize, optimizer="adamw", kl=0)
        sizes = shapes.sizes_for(model_settings, model)
        layout = {"ranks": 1, "number_bytes": 2, "shares_prefixes": shares}
        memory = LearnerMemory(sizes=sizes, train=train, context=context, **layout)
        estimate, peak = sum(memory.terms.values()), metrics.get("peak_gpu_gib", 0)
        case = f"{family}, {quantize}{', shared prefixes' * shares}"
        print(f"{case}: {peak:.1f} GiB against an estimated {estimate:.1f}; {speed:,.0f} tokens a second")
        assert metrics["grad_norm"] > 0
        if on_gpu and has_kernels:
            assert 0.5 * estimate < peak < 1.15 * estimate
    shutil.rmtree(model)


@pytest.mark.parametrize("family", shapes.ONE_LAYER_OF_EACH_KIND)
def test_the_shapes_for_a_gpu_have_the_parameters_that_the_plan_counts(family, tmp_path):
    settings = shapes.shipped_settings(family)
    counted = sum(each.numel() for each in shapes.random_model(family, settings, "meta").parameters())
    assert counted == pytest.approx(shapes.sizes_for(settings, tmp_path).parameters, rel=0.01)


@needs_cuda
def test_nvml_sees_what_is_allocated(monkeypatch):
    if not find_spec("pynvml"):
        monkeypatch.setitem(sys.modules, "pynvml", plain_nvml.PYNVML)
    from appliance.machine.usage import gpu_use

    torch.ones(1, device="cuda")
    before = sum(each.used_bytes for each in gpu_use())
    held = torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
    readings = gpu_use()
    assert sum(each.used_bytes for each in readings) - before == pytest.approx(held.nbytes, rel=0.1)
    assert torch.cuda.get_device_name() in {each.name for each in readings}
