"""Both trainers get the same orders over the trainer wire, and must do the same with them."""

import asyncio
import random
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from appliance.gateway.engine import Engine, Sampling
from appliance.gateway.session import Budget, Chain, Session
from appliance.machine.detect import Gpu, this_machine
from appliance.provision.weights import convert
from appliance.recipe.loading import load_recipe
from appliance.store.folder import RunFolder
from appliance.supervisor.planning import planned
from appliance.supervisor.trainer_process import running_trainer
from appliance.trainers.wire import Order, TrainedSegment
from tests.slime.options import ON_CPU

SETTINGS = (
    "train.lora_rank=0 train.groups=4 train.group_size=4 train.temperature=0.8 train.lr=1e-3 "
    "train.adam_beta2=0.9 train.weight_decay=0.5 train.max_grad_norm=0.7 model.context=2048"
)


@asynccontextmanager
async def trainer(name, model, folder, *settings, gpus=0):
    recipe = load_recipe("starter", [f"model.name={model}", f"train.trainer={name}", *SETTINGS.split(), *settings])
    cards = [Gpu(name="H100", memory_gib=80, capability="9.0", index=index) for index in range(gpus)]
    plan = planned(recipe, this_machine().model_copy(update={"gpus": cards}))
    if name == "slime":
        convert(model, plan.shape.flags, plan.stack, plan.gpus, lambda *_: None)
    (folder := folder / name).mkdir(exist_ok=True)
    async with running_trainer(plan, model, RunFolder(folder)) as link:
        yield link, await link.hello()


async def uneven_order(address):
    """Three groups of 3, 2 and 2 episodes out of 11 scored, with one to three segments and masked tool output."""
    engine, chance, segments = Engine(address), random.Random(0), []
    for episode, (group, count) in enumerate([(0, 1), (0, 3), (0, 1), (1, 2), (1, 1), (2, 1), (2, 2)]):
        advantage = chance.uniform(-1.5, 1.5)
        for _ in range(count):
            tokens, mask, logprobs = [], [], []
            for _turn in range(2):
                given = [chance.randrange(100, 9000) for _ in range(chance.randrange(2, 9))]
                reply = await engine.generate(tokens + given, chance.randrange(1, 9), Sampling(0.8, [], []), "0")
                tokens += given + reply.tokens
                mask += [0] * len(given) + [1] * len(reply.tokens)
                logprobs += [0.0] * len(given) + reply.logprobs
            segments.append(TrainedSegment(group, episode, advantage, tokens, mask, logprobs))
    await engine.close()
    return Order("train", 1, tuple(segments), 11)


async def trained(link, order, steps):
    figures = []
    for step in steps:
        figures.append(await link.train(replace(order, step=step)))
        await link.update(step)
    return figures


@pytest.mark.parametrize(
    ("algorithm", "layout"),
    [
        ("train.updates_per_step=2 train.importance_cap=1.2 train.kl=0.1", "gpus.train=2 slime.tensor_parallel=1"),
        ("train.updates_per_step=1 train.importance_cap=0", "gpus.train=2 slime.tensor_parallel=2"),
    ],
    ids=["data parallel, with KL and importance weights", "tensor parallel"],
)
async def test_both_trainers_have_the_same_loss_also_after_a_resume(
    box, cpu_stack, tiny_model, tmp_path, algorithm, layout
):
    settings = algorithm.split()
    on_slime = [*settings, *layout.split(), "slime.context_parallel=1", ON_CPU]
    async with trainer("slime", tiny_model, tmp_path, *on_slime, gpus=3) as (link, hello):
        order = await uneven_order(hello.engine)
        theirs = await trained(link, order, [1, 2])
        await link.save(2)
    async with trainer("slime", tiny_model, tmp_path, *on_slime, "train.lr=3e-3", gpus=3) as (link, hello):
        assert hello.step == 2
        theirs += await trained(link, order, [3, 4])

    async with trainer("embedded", tiny_model, tmp_path, *settings) as (link, _):
        ours = await trained(link, order, [1, 2])
        await link.save(2)
    async with trainer("embedded", tiny_model, tmp_path, *settings, "train.lr=3e-3") as (link, _):
        ours += await trained(link, order, [3, 4])

    for step, (slime, embedded) in enumerate(zip(theirs, ours, strict=True), 1):
        print(step, {name: (slime[name], embedded[name]) for name in ("loss", "grad_norm")})
        for name in ("loss", "grad_norm", "lr", "updates", "trained_tokens"):
            assert slime[name] == pytest.approx(embedded[name], rel=1e-3, abs=1e-5), (step, name)
    assert theirs[0]["logprob_gap"] < 1e-4 < theirs[1]["logprob_gap"]
    assert theirs[-1]["clip_fraction"] > 0 and theirs[-1].get("importance_clip_fraction", 1) > 0


async def test_a_weight_update_in_the_middle_of_a_turn_loses_nothing(box, cpu_stack, tiny_model, template, tmp_path):
    async with trainer("slime", tiny_model, tmp_path, "gpus.serve=2", ON_CPU, gpus=3) as (link, hello):
        await link.train(await uneven_order(hello.engine))
        engine = Engine(hello.engine)
        engine.now_serving(0, hello.label)
        sessions = [Session(engine, template, Budget(2048, 1, 2000, 0.8), str(key), lambda _: None) for key in range(4)]
        turns = asyncio.gather(*(session.turn(Chain(), [100, 200], []) for session in sessions))
        # Once these have been answered, the long turns are under way on both engines.
        await asyncio.gather(*(engine.generate([5], 20, Sampling(1, [], []), str(key)) for key in range(4)))
        with engine.holding():
            engine.now_serving(1, await link.update(1))
        for turn in await turns:
            assert turn.finish == "stop" or len(turn.sampled) == len(turn.logprobs) == 2000
            assert list(turn.versions) == sorted(turn.versions)
        assert any(set(turn.versions) == {0, 1} for turn in turns.result())
        await engine.close()
