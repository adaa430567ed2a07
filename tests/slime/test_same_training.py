"""Both trainers get the same commands over the trainer wire, and must do the same with them."""

import asyncio
import random
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from appliance.errors import InfraError
from appliance.gateway.clients.engine import Sampling
from appliance.gateway.clients.sglang import SGLangClient
from appliance.gateway.session import Budget, SegmentBuilder
from appliance.gateway.tokens.session import EngineSession
from appliance.machine.detect import Gpu, this_machine
from appliance.planning import make_plan
from appliance.recipe.loading import load_recipe
from appliance.store.folder import RunFolder
from appliance.trainers.process import running_trainer
from appliance.trainers.protocol import NOT_FINITE, Command, TrainSample
from appliance.trainers.slime.convert import convert_weights
from tests.slime.options import ON_CPU

SETTINGS = (
    "train.lora_rank=0 train.groups=4 train.group_size=4 train.temperature=0.8 train.lr=1e-3 "
    "train.adam_beta2=0.9 train.weight_decay=0.5 train.max_grad_norm=0.7 model.context=2048"
)


@asynccontextmanager
async def trainer(name, model, folder, *settings, gpus=0):
    recipe = load_recipe("starter", [f"model.name={model}", f"train.trainer={name}", *SETTINGS.split(), *settings])
    cards = [Gpu(name="H100", memory_gib=80, capability="9.0", index=index) for index in range(gpus)]
    plan = make_plan(recipe, this_machine().model_copy(update={"gpus": cards}))
    if name == "slime":
        convert_weights(model, plan.shape.flags, plan.stack, plan.gpus, lambda *_: None)
    folder = folder / name
    folder.mkdir(exist_ok=True)
    async with running_trainer(plan, model, RunFolder(folder)) as handle:
        yield handle, await handle.hello()


async def uneven_batch(address):
    """Three groups of 3, 2 and 2 episodes out of 11 scored, with one to three segments and masked tool output."""
    engine = SGLangClient(address)
    chance = random.Random(0)
    segments = []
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
            segments.append(TrainSample(group, episode, advantage, tokens, mask, logprobs))
    await engine.close()
    return Command("train", 1, tuple(segments), 11)


async def train_steps(handle, command, steps):
    metrics = []
    for step in steps:
        metrics.append(await handle.train(replace(command, step=step)))
        await handle.update(step)
    return metrics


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
    async with trainer("slime", tiny_model, tmp_path, *on_slime, gpus=3) as (handle, hello):
        command = await uneven_batch(hello.engine)
        theirs = await train_steps(handle, command, [1, 2])
        await handle.save(2)
    async with trainer("slime", tiny_model, tmp_path, *on_slime, "train.lr=3e-3", gpus=3) as (handle, hello):
        assert hello.step == 2
        theirs += await train_steps(handle, command, [3, 4])

    async with trainer("embedded", tiny_model, tmp_path, *settings) as (handle, _):
        ours = await train_steps(handle, command, [1, 2])
        await handle.save(2)
    async with trainer("embedded", tiny_model, tmp_path, *settings, "train.lr=3e-3") as (handle, _):
        ours += await train_steps(handle, command, [3, 4])

    for step, (slime, embedded) in enumerate(zip(theirs, ours, strict=True), 1):
        print(step, {name: (slime[name], embedded[name]) for name in ("loss", "grad_norm")})
        for name in ("loss", "grad_norm", "lr", "updates", "trained_tokens"):
            assert slime[name] == pytest.approx(embedded[name], rel=1e-3, abs=1e-5), (step, name)
    assert theirs[0]["logprob_gap"] < 1e-4 < theirs[1]["logprob_gap"]
    assert theirs[-1]["clip_fraction"] > 0 and theirs[-1].get("importance_clip_fraction", 1) > 0


async def test_both_trainers_have_the_same_options_rates_and_refusals(box, cpu_stack, tiny_model, tmp_path):
    """Steps 3 and 8 send no command. Field case 34."""
    always = ["train.steps=10", "train.warmup_steps=2", "train.lr_decay=linear", "train.updates_per_step=2"]
    before = [*always, "train.importance_cap=0", "train.dual_clip=1.5", "train.kl=0.1"]
    after = [*always, "train.ratio=sequence", "train.clip_low=3e-4", "train.clip_high=4e-4"]
    command = None
    metrics = {}
    for name, gpus, more in [("slime", 3, ["gpus.train=2", "slime.tensor_parallel=1", ON_CPU]), ("embedded", 0, [])]:
        async with trainer(name, tiny_model, tmp_path, *before, *more, gpus=gpus) as (handle, hello):
            command = command or off_policy(await uneven_batch(hello.engine))
            metrics[name] = await train_steps(handle, replace(command, denominator=150, sum_tokens=True), [1, 2, 4, 5])
            await handle.save(5)
            beyond_float32 = replace(command.segments[0], advantage=1e39)
            with pytest.raises(InfraError) as refusal:
                await handle.train(replace(command, step=6, segments=(beyond_float32, *command.segments[1:])))
            assert refusal.value.cause == NOT_FINITE
        async with trainer(name, tiny_model, tmp_path, *after, *more, gpus=gpus) as (handle, hello):
            metrics[name] += await train_steps(handle, command, [6, 7, 9, 10])
            print(name, metrics[name])
            if name == "slime":
                assert "--sglang-mem-fraction-static" in (await out_of_memory_in_the_engine(handle, hello)).fix

    rates = [1e-3 * eighths / 8 for eighths in (4, 8, 7, 6, 5, 4, 2, 1)]
    for slime, embedded, rate in zip(metrics["slime"], metrics["embedded"], rates, strict=True):
        assert (slime["lr"], embedded["lr"]) == pytest.approx((rate, rate))
        for name in ("loss", "grad_norm"):
            assert slime[name] == pytest.approx(embedded[name], rel=1e-3, abs=1e-5), (rate, name)
    for name in ("entropy", "clip_fraction"):
        assert metrics["slime"][0][name] == pytest.approx(metrics["embedded"][0][name], rel=1e-3)
    assert metrics["slime"][4]["clip_fraction"] > 0


def off_policy(command):
    """Ratios from 0.4 to 2.7, which pass every bound."""
    chance = random.Random(1)
    moved = [replace(each, logprobs=[p + chance.uniform(-1, 1) for p in each.logprobs]) for each in command.segments]
    return replace(command, segments=tuple(moved))


async def out_of_memory_in_the_engine(handle, hello):
    engine = SGLangClient(hello.engine)
    too_large = asyncio.create_task(engine.generate([4242] * 3, 1, Sampling(1, [], []), "0"))
    with pytest.raises(InfraError, match=r"while sampling.*CUDA out of memory") as failure:
        await asyncio.wait_for(handle.failure(), 300)
    too_large.cancel()
    await asyncio.gather(too_large, return_exceptions=True)
    await engine.close()
    return failure.value


async def test_a_weight_update_in_the_middle_of_a_turn_loses_nothing(box, cpu_stack, tiny_model, template, tmp_path):
    async with trainer("slime", tiny_model, tmp_path, "gpus.serve=2", ON_CPU, gpus=3) as (handle, hello):
        await handle.train(await uneven_batch(hello.engine))
        engine = SGLangClient(hello.engine)
        engine.now_serving(0, hello.weight_version)
        sessions = [
            EngineSession(engine, template, Budget(2048, 1, 2000, 0.8), str(key), lambda _: None) for key in range(4)
        ]
        turns = asyncio.gather(*(session.turn(SegmentBuilder(), [100, 200], []) for session in sessions))
        # Once these have been answered, the long turns are under way on both engines.
        await asyncio.gather(*(engine.generate([5], 20, Sampling(1, [], []), str(key)) for key in range(4)))
        with engine.hold_requests():
            engine.now_serving(1, await handle.update(1))
        for turn in await turns:
            assert turn.finish == "stop" or len(turn.completion_ids) == len(turn.logprobs) == 2000
            assert list(turn.versions) == sorted(turn.versions)
        assert any(set(turn.versions) == {0, 1} for turn in turns.result())
        await engine.close()


async def test_an_engine_whose_cached_state_is_corrupted_stops_the_run(box, cpu_stack, tiny_model, tmp_path):
    async with trainer("slime", tiny_model, tmp_path, "train.steps=20", ON_CPU, gpus=2) as (handle, hello):
        command = await uneven_batch(hello.engine)
        await train_steps(handle, command, [10])
        engine = SGLangClient(hello.engine)
        await engine.generate([4243] * 3, 1, Sampling(1, [], []), "0")
        await engine.close()
        with pytest.raises(InfraError, match="samples from a wrong state when it reuses its cache"):
            await train_steps(handle, command, [20])
