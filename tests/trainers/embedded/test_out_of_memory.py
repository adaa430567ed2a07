import asyncio
import sys

import pytest

from appliance.errors import InfraError
from appliance.gateway.clients.engine import Sampling
from appliance.gateway.clients.sglang import SGLangClient
from appliance.machine.detect import this_machine
from appliance.recipe.loading import load_recipe
from appliance.store.folder import RunFolder
from appliance.trainers.embedded.backend import EmbeddedBackend, EmbeddedPlan
from appliance.trainers.process import running_trainer
from appliance.trainers.protocol import Command
from tests.support.training import PROMPT, SEGMENTS

GREEDY = """
import os, torch
from appliance.trainers.embedded.worker import __main__, learner, sampler
sampler.draw_tokens = learner.Learner.backward = lambda *_, **__: torch.empty(1 << 58)
os._exit(__main__.main())
"""


@pytest.mark.parametrize(("phase", "key"), [("sampling", "train.concurrency"), ("training", "model.context")])
async def test_running_out_of_memory_names_the_phase_and_its_setting(tiny_model, tmp_path, monkeypatch, phase, key):
    monkeypatch.setattr(
        EmbeddedPlan, "command", lambda _, folder: [sys.executable, "-c", GREEDY, str(folder / "trainer.json")]
    )
    plan = EmbeddedBackend().plan(load_recipe("starter"), this_machine().model_copy(update={"gpus": []}), None)
    async with running_trainer(plan, tiny_model, RunFolder(tmp_path)) as handle:
        engine = SGLangClient((await handle.hello()).engine)
        sampling = engine.generate(PROMPT, 1, Sampling(1, [], []), "0") if phase == "sampling" else None
        work = asyncio.create_task(sampling or handle.train(Command("train", 1, tuple(SEGMENTS), 5)))
        with pytest.raises(InfraError, match=f"ran out of memory while {phase}") as failure:
            await asyncio.wait_for(handle.failure(), 120)
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        await engine.close()
    assert failure.value.fix.startswith(f"Lower {key}")
