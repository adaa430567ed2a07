"""gpt-oss's attention in fused kernels, against the one in transformers that holds all scores."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from appliance.trainers.embedded.worker import sink_attention
from appliance.trainers.embedded.worker.models import load_model
from tests.support.models import save_tiny_model
from tests.support.training import DEVICE, PROMPT, plain_logprobs, sample, settings_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(real_model, tmp_path_factory):
    """Its first layer has a window of 12 tokens."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), "gpt_oss", real_model, vocab_size=256)


def eager(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(DEVICE)


@pytest.mark.parametrize("queries_at_once", [1, 7, 1024])
def test_logprobs_and_gradients_are_those_of_eager_attention(model, monkeypatch, queries_at_once):
    monkeypatch.setattr(sink_attention, "_QUERIES_AT_ONCE", queries_at_once)
    results = []
    for each in (ours := load_model(str(model), DEVICE), eager(model)):
        logprobs = plain_logprobs(each, 2 * PROMPT)
        logprobs.mean().backward()
        results.append({"logprobs": logprobs} | {name: weight.grad for name, weight in each.named_parameters()})
    assert ours.config._attn_implementation == sink_attention.SINK_ATTENTION
    assert results[0]["model.layers.0.self_attn.sinks"].abs().max() > 1e-3
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


def test_the_sampler_decodes_past_the_window(model, start_sampler):
    replies = sample(start_sampler(settings_for(model)), [PROMPT, PROMPT[:5]], tokens=16)
    for reply in replies:
        wanted = plain_logprobs(eager(model), reply.prompt + reply.tokens)[-len(reply.tokens) :]
        assert reply.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
