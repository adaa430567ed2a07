"""The CPU's optimisations change no number, and give way to plain PyTorch where a private operator is missing."""

import platform
from collections import Counter
from dataclasses import replace

import pytest
import torch

from appliance.machine.detect import this_machine
from appliance.recipe.loading import load_recipe
from appliance.trainers.embedded.backend import EmbeddedPlan
from appliance.trainers.embedded.worker.cpu import onednn, onednn_attention, split_attention
from appliance.trainers.embedded.worker.cpu.linear import PackedLinear
from appliance.trainers.embedded.worker.cpu.variables import CPU_VARIABLES
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.sampler import GenerationRequest
from tests.support.training import SEGMENTS, settings_for

PRIVATE_OPERATORS = {"_reorder_linear_weight", "_linear_pointwise", "_scaled_dot_product_flash_attention_for_cpu"}
LONG_PREFIX = list(range(1000, 1200))


class OperatorNamespace:
    """Stands in for a namespace of `torch.ops`. It counts the uses of the private operators, and can break them."""

    def __init__(self, real, uses, fault):
        self.real = real
        self.uses = uses
        self.fault = fault

    def __getattr__(self, name):
        if name not in PRIVATE_OPERATORS:
            return getattr(self.real, name)
        self.uses[name] += 1
        if self.fault == "missing":
            raise AttributeError(name)
        if self.fault == "other arguments":
            return torch.ops.aten.relu
        return getattr(self.real, name)


def forget_probes():
    onednn.is_used.cache_clear()
    split_attention.is_available.cache_clear()


@pytest.fixture
def sample_and_train(tiny_model, start_sampler):
    def run(fault):
        """Return the sampled tokens, their logprobs, the gradients, and the uses of each private operator."""
        uses = Counter()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(onednn, "_is_preferred", lambda: True)
            for name in ("aten", "mkldnn"):
                patch.setattr(torch.ops, name, OperatorNamespace(getattr(torch.ops, name), uses, fault))
            forget_probes()
            settings = settings_for(tiny_model, devices=["cpu"], lora_rank=4)
            requests = [GenerationRequest([*LONG_PREFIX, token], 30, temperature=0) for token in (5, 6, 7)]
            start_sampler(settings, waiting=requests)
            for request in requests:
                request.done.result(120)
            learner = Learner(settings)
            for weight in learner.trainable.values():
                weight.data += 0.02 * torch.randn_like(weight)
            learner.backward(learner.scorer.packs(SEGMENTS), {}, 7)
        tokens = [request.tokens for request in requests]
        logprobs = torch.tensor([request.logprobs for request in requests])
        gradients = {name: weight.grad for name, weight in learner.trainable.items()}
        return tokens, logprobs, gradients, uses

    yield run
    forget_probes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86-64 has oneDNN's operators.")
@pytest.mark.parametrize("fault", ["missing", "other arguments"])
def test_plain_pytorch_gives_the_same_numbers_as_the_private_operators(sample_and_train, fault):
    tokens, logprobs, gradients, uses = sample_and_train(None)
    assert all(uses[name] > 1 for name in PRIVATE_OPERATORS)

    plain_tokens, plain_logprobs, plain_gradients, plain_uses = sample_and_train(fault)
    assert max(plain_uses.values()) == 1, "An operator that has failed once is not tried again."
    assert plain_tokens == tokens
    torch.testing.assert_close(plain_logprobs, logprobs, atol=1e-4, rtol=0)
    assert max(gradient.abs().max() for gradient in gradients.values()) > 1e-3
    torch.testing.assert_close(plain_gradients, gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86-64 has oneDNN's operators.")
@pytest.mark.parametrize(("scale", "value_size"), [(None, 16), (0.7, 24), (30.0, 16)])
def test_attention_through_onednn_is_that_of_pytorch_in_float64(scale, value_size):
    torch.manual_seed(0)
    sizes = [(130, 16), (77, 16), (77, value_size)]
    # Heads and tokens are swapped in memory, as in the sampler's cache.
    states = [torch.randn(1, tokens, 3, size).transpose(1, 2).requires_grad_() for tokens, size in sizes]
    bias = torch.where(torch.rand(130, 77) < 0.5, 0.0, -torch.inf)
    grad_output = torch.randn(1, 3, 130, value_size)

    query, keys, values = (each.double() for each in states)
    scores = query @ keys.mT * (scale or 0.25) + bias
    expected = (scores.softmax(-1) @ values).float()
    expected_gradients = torch.autograd.grad(expected, states, grad_output)

    output = onednn_attention.attend(*states, bias, scale)
    gradients = torch.autograd.grad(output, states, grad_output)
    for got, wanted in zip([output, *gradients], [expected, *expected_gradients], strict=True):
        assert (got - wanted).abs().max() < 1e-4 * wanted.abs().max()


def test_only_a_run_on_the_cpu_gets_the_variables_for_it(tmp_path, monkeypatch):
    for name in CPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    on_cpu = EmbeddedPlan(recipe=load_recipe("starter"), machine=this_machine())
    on_gpu = replace(on_cpu, train_gpus=(0,), serve_gpus=(0,))
    assert CPU_VARIABLES.items() <= on_cpu.launch(tmp_path, tmp_path, tmp_path).env.items()
    assert not CPU_VARIABLES.keys() & on_gpu.launch(tmp_path, tmp_path, tmp_path).env.keys()


@pytest.mark.parametrize("with_onednn", [False, True])
def test_the_sampler_takes_new_weights_into_the_memory_of_the_old(monkeypatch, with_onednn):
    if with_onednn and platform.machine() != "x86_64":
        pytest.skip("Only x86-64 has oneDNN's operators.")
    monkeypatch.setattr(onednn, "is_used", lambda: with_onednn)
    layer = PackedLinear(torch.nn.Linear(96, 200, bias=False))
    held, weight, inputs = layer._packed_weight, torch.randn(200, 96), torch.randn(7, 96)
    layer.load(weight)
    assert layer._packed_weight is held
    torch.testing.assert_close(layer(inputs), inputs @ weight.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("capability", "expected"), [("AVX512", True), ("AVX2", False)])
def test_attention_goes_through_onednn_only_with_avx512(monkeypatch, capability, expected):
    monkeypatch.setattr(onednn, "is_used", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    states = torch.zeros(1, 1, 256, 8)
    assert onednn_attention.is_quicker(states, states) == expected
