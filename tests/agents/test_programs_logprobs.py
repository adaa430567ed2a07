"""The real model on the embedded engine, under the real pi."""

import asyncio
import tempfile
import threading
from dataclasses import replace
from itertools import takewhile

import pytest
import torch
from aiohttp import web

from appliance.gateway.clients.engine import Sampling
from appliance.gateway.clients.sglang import SGLangClient
from appliance.records import Ending, segments_of
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.sampler import Sampler
from appliance.trainers.embedded.worker.server import start_engine
from appliance.trainers.protocol import TrainSample
from tests.support.engine import END, scripted_engine, tokens_of
from tests.support.programs import play, shell
from tests.support.tasks import make_task
from tests.support.training import settings_for

CONTEXT = 4096
PI = ("agent.name=pi", f"model.context={CONTEXT}", "agent.max_turns=4", "agent.timeout=900")
DICTATED = 0.0


@pytest.fixture
def limits(limits):
    return replace(limits, memory_bytes=4 << 30)


@pytest.fixture
async def engine(real_model):
    sampler, stopping = Sampler(settings_for(real_model, context=CONTEXT)), threading.Event()
    serving = asyncio.create_task(asyncio.to_thread(sampler.serve, stopping))
    with tempfile.TemporaryDirectory() as folder:
        server, engine = await start_engine(sampler, CONTEXT, f"{folder}/engine"), SGLangClient(f"unix:{folder}/engine")
        yield engine
        await engine.close()
        await server.cleanup()
    stopping.set()
    await serving


@torch.no_grad()
def largest_gap(model, episode):
    (segment,) = segments_of(episode.turns)
    learner = Learner(settings_for(model, context=CONTEXT))
    (pack,) = learner.scorer.packs([TrainSample(0, 0, 1.0, segment.tokens, segment.loss_mask, segment.logprobs)])
    pairs = zip(learner.scorer.score(pack).logprobs.tolist(), pack.rollout_logprobs, strict=True)
    gaps = [abs(ours - sampled) for ours, sampled in pairs if sampled != DICTATED]
    print(
        f"{len(episode.turns)} turns, {len(gaps)} of {len(segment.tokens)} tokens sampled, largest gap {max(gaps):.1e}"
    )
    return max(gaps)


async def test_the_trainer_agrees_with_the_sampler(runtime, template, engine, real_model, tmp_path):
    group, _ = await play(runtime, template, engine, make_task(tmp_path), tmp_path, *PI, "agent.max_turn_tokens=48")
    (episode,) = group.episodes
    assert episode.reward is not None and largest_gap(real_model, episode) < 1e-4


async def test_they_agree_after_tool_turns_too(runtime, template, engine, real_model, tmp_path):
    """This model is too small to call a tool, so a call is put after what it samples."""

    async def with_a_call(request):
        part = await engine.generate(request["input_ids"], 12, Sampling(1.0, (), template.stop_ids), "")
        # An end, or the start of a call of its own, would spoil ours.
        count = len(list(takewhile(lambda token: token > END and "<" not in template.decode([], [token]), part.tokens)))
        rows = [[logprob, token, None] for logprob, token in zip(part.logprobs, part.tokens[:count], strict=False)]
        rows += [[DICTATED, token, None] for token in (*tokens_of(real_model, shell("pi", "cat maths.py")), END)]
        meta = {"finish_reason": {"type": "stop"}, "completion_tokens": len(rows), "weight_version": "0"}
        return web.json_response({"meta_info": meta | {"output_token_logprobs": rows}})

    async with scripted_engine(with_a_call) as (helped, _):
        group, _ = await play(runtime, template, helped, make_task(tmp_path), tmp_path, *PI)
    (episode,) = group.episodes
    assert episode.ending == Ending.TURN_LIMIT and largest_gap(real_model, episode) < 1e-4
