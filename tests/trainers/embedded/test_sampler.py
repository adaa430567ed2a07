import asyncio
import platform
import tempfile
from collections import Counter

import aiohttp
import pytest
import torch

from appliance.gateway.chat import Chat
from appliance.gateway.clients.scoring import ScoringClient
from appliance.gateway.clients.sglang import SGLangClient
from appliance.gateway.session import Budget
from appliance.gateway.tokens.session import EngineSession
from appliance.records import Message, segments_of
from appliance.trainers.embedded.worker import tree_cache
from appliance.trainers.embedded.worker.cpu import onednn
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.models import load_model
from appliance.trainers.embedded.worker.sampler import GenerationRequest
from appliance.trainers.embedded.worker.server import start_engine
from appliance.trainers.embedded.worker.weights import changed_weights
from appliance.trainers.protocol import Command, TrainSample
from tests.support.commands import until
from tests.support.engine import tokens_of
from tests.support.training import DEVICE, PROMPT, SEGMENTS, plain_logprobs, sample, settings_for

pytestmark = pytest.mark.slow


@torch.no_grad()
def assert_plain(model, requests):
    for each in requests:
        wanted = plain_logprobs(model, each.prompt + each.tokens, each.temperature)[-len(each.tokens) :]
        assert each.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.fixture
async def serve():
    runners = []
    with tempfile.TemporaryDirectory() as folder:

        async def start(sampler):
            runners.append(await start_engine(sampler, 256, f"{folder}/engine"))
            return f"{folder}/engine"

        yield start
        for runner in runners:
            await runner.cleanup()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_logprobs_match_plain_transformers_before_and_after_an_update(any_model, start_sampler, lora_rank):
    settings = settings_for(any_model, lr=1e-2, lora_rank=lora_rank)
    sampler, learner = start_sampler(settings), Learner(settings)
    assert bool(sampler.fallback_reason) == (any_model.name in ("mistral", "granite", "mamba", "qwen3_5_text"))
    for step in (1, 2):
        first = sample(sampler, [PROMPT, PROMPT, PROMPT[:15], [*PROMPT[:4], *range(300, 330)]], temperature=0.7)
        assert_plain(learner.model, first + sample(sampler, [[*each.prompt, *each.tokens, 9, 9] for each in first]))
        learner.train(Command("train", step, tuple(SEGMENTS), 5))
        sampler.load(changed_weights(learner.model), step).result(60)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86-64 has both libraries.")
def test_both_matrix_libraries_sample_and_train_alike(tiny_model, start_sampler, monkeypatch):
    norms = []
    for is_used in (False, True):
        monkeypatch.setattr(onednn, "is_used", lambda is_used=is_used: is_used)
        settings = settings_for(tiny_model, lora_rank=4)
        assert_plain(load_model(str(tiny_model), DEVICE), sample(start_sampler(settings), [PROMPT]))
        norms.append(Learner(settings).train(Command("train", 1, tuple(SEGMENTS), 5))["grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_the_cache_is_freed_only_while_no_request_uses_it(tiny_model, start_sampler):
    sampler = start_sampler(settings_for(tiny_model))
    sampler.submit(running := GenerationRequest(PROMPT, 100_000))
    until(lambda: running.tokens, "a token")
    sampler.free_cache().result(60)
    assert sample(sampler, [PROMPT])[0].cached_tokens
    running.done.cancel()
    until(lambda: running.finish_reason, "the request to end")
    sampler.free_cache().result(60)
    assert not sample(sampler, [PROMPT])[0].cached_tokens


def test_prefixes_are_reused_and_stay_exact_when_the_cache_is_tight(tiny_model, start_sampler, monkeypatch):
    monkeypatch.setattr(tree_cache, "_REPLY_RESERVE", 6)
    monkeypatch.setattr(tree_cache, "_DRAFT_BATCH_TOKENS", 8)
    sampler = start_sampler(settings_for(tiny_model))
    first = sample(sampler, [PROMPT] * 6)
    second = sample(sampler, [[*each.prompt, *each.tokens, 9] for each in first])
    assert [each.cached_tokens for each in first + second] == [0] + [20] * 5 + [25] * 6
    sampler._cache.capacity, sampler._cache._batch_tokens = 90, 7
    third = sample(sampler, [[*PROMPT[: n % 5], *range(n, n + 20)] for n in range(200, 220)])
    assert_plain(load_model(str(tiny_model), DEVICE), first + second + third)
    assert len(sampler._cache) <= 90


def test_long_episodes_keep_their_cache_from_turn_to_turn_and_store_their_prompt_once(tiny_model, start_sampler):
    sampler = start_sampler(settings_for(tiny_model, context=4096))
    sampler._cache.capacity = 1500 + 8 * 4 * 260
    prompts = [list(range(1000, 2500))] * 8
    for turn in range(4):
        replies = sample(sampler, prompts, tokens=10)
        assert not turn or all(len(each.prompt) - each.cached_tokens <= 201 for each in replies)
        prompts = [[*each.prompt, *each.tokens, *range(3000 + 200 * turn, 3200 + 200 * turn)] for each in replies]
    assert sampler._cache.computed_tokens < 1500 + 8 * 3 * 200 + 8 * 4 * 2 * 10
    assert_plain(load_model(str(tiny_model), DEVICE), replies[:2])


def test_drafts_save_passes_and_change_no_logprob(real_model, start_sampler):
    sampler, passes = start_sampler(settings_for(real_model)), []
    sampler._model.base_model.register_forward_hook(lambda *_: passes.append(1))
    prompt = tokens_of(real_model, "red green blue pink grey " * 6 + "red")
    (greedy,) = sample(sampler, [prompt], tokens=24, temperature=0)
    assert greedy.tokens[:5] == prompt[-5:] and len(passes) <= 6
    assert_plain(load_model(str(real_model), DEVICE), sample(sampler, [prompt] * 4, tokens=12, temperature=1.5))


def test_tokens_are_drawn_as_often_as_their_logprobs_say(real_model, start_sampler):
    sampler, prompt = start_sampler(settings_for(real_model)), tokens_of(real_model, "My favourite colour is")
    drawn = Counter((each.tokens[0], round(each.logprobs[0], 3)) for each in sample(sampler, [prompt] * 3000, tokens=1))
    for (_, logprob), count in drawn.most_common(4):
        expected = 3000 * torch.tensor(logprob).exp().item()
        assert abs(count - expected) < 5 * expected**0.5
    best = [max(drawn, key=lambda each: each[1])[0]]
    for narrow in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}):
        assert [each.tokens for each in sample(sampler, [prompt] * 20, tokens=1, **narrow)] == [best] * 20


def test_an_update_aborts_with_partial_tokens_and_a_withdrawn_request_ends(tiny_model, start_sampler):
    sampler = start_sampler(settings_for(tiny_model))
    kept, withdrawn = GenerationRequest(PROMPT, 10**6), GenerationRequest(PROMPT, 10**6)
    for request in (kept, withdrawn):
        sampler.submit(request)
    until(lambda: withdrawn.tokens, "a first token")
    withdrawn.done.cancel()
    until(lambda: withdrawn.finish_reason, "the withdrawal")
    sampler.load([], 5).result(60)
    assert (kept.finish_reason["type"], kept.weight_version, sampler.weight_version) == (
        "abort",
        "0",
        "5",
    ) and kept.tokens


async def test_through_the_gateway_sampler_and_trainer_agree(real_model, template, start_sampler, serve):
    settings = settings_for(real_model)
    engine = SGLangClient(f"unix:{await serve(start_sampler(settings))}")

    async def episode(number):
        turns = []
        chat = Chat(EngineSession(engine, template, Budget(256, 2, 12, 1.0), str(number), turns.append))
        await chat.reply(Message("user", "Write a function."), prefill="def", stop=["("])
        await chat.reply(Message("user", "Explain it."))
        (made,) = segments_of(turns)
        return TrainSample(0, number, 1.0, made.tokens, made.loss_mask, made.logprobs)

    segments = await asyncio.gather(*map(episode, range(4)))
    await engine.close()
    learner = Learner(settings)
    with torch.no_grad():
        for pack in learner.scorer.packs(segments):
            assert learner.scorer.score(pack).logprobs.tolist() == pytest.approx(pack.rollout_logprobs, abs=1e-4)


async def test_the_wire_is_sglangs(real_model, start_sampler, serve):
    socket, prompt = await serve(start_sampler(settings_for(real_model))), tokens_of(real_model, "1, 2, 3, 4,")
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket)) as session:

        async def generate(ids, **options):
            body = {"input_ids": ids, "sampling_params": {"temperature": 0} | options, "return_logprob": True}
            async with session.post("http://engine/generate", json=body) as response:
                return response.status, await response.json()

        _, stopped = await generate(prompt, stop=[", 6"])
        assert (stopped["text"], stopped["meta_info"]["finish_reason"]) == (" 5, 6", {"type": "stop", "matched": ", 6"})
        assert [row[1] for row in stopped["meta_info"]["output_token_logprobs"]] == stopped["output_ids"]
        assert (await generate(prompt, stop_token_ids=[prompt[-1]]))[1]["text"] == " 5,"
        assert (await generate([50] * 249))[1]["meta_info"]["finish_reason"] == {"type": "length", "length": 5}
        for bad in ([50] * 250, [], [10**6], "text"):
            status, body = await generate(bad)
            assert status == 400 and body["error"]["message"]


async def test_the_logprobs_of_given_tokens_are_the_plain_models(any_model, start_sampler, serve, monkeypatch):
    monkeypatch.setattr(tree_cache, "_LOGITS_AT_ONCE", 8 * 49152)
    client = ScoringClient(f"unix:{await serve(start_sampler(settings_for(any_model)))}")
    asked = [([*PROMPT, 5, 6, 7], 20), ([*PROMPT, 5, 8], 1), ([*PROMPT, 5, 6, 7], 22)]
    found = await asyncio.gather(*(client.prompt_logprobs(*each) for each in asked))
    await client.close()
    model = load_model(any_model, DEVICE)
    for (tokens, first), logprobs in zip(asked, found, strict=True):
        assert logprobs == pytest.approx(plain_logprobs(model, tokens)[first - 1 :].tolist(), abs=1e-4)
