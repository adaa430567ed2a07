"""Both ends of the trainer wire, over a real socket."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from appliance.errors import InfraError
from appliance.trainers import handle as handle_module
from appliance.trainers.handle import TrainerHandle
from appliance.trainers.protocol import Command, SupervisorClient, TrainSample

COMMAND = Command("train", 3, (TrainSample(1, 2, 0.5, [7, 8], [0, 1], [0.0, -0.25]),), 4)


@pytest.fixture
async def wire(monkeypatch):
    monkeypatch.setattr(handle_module, "POLL_SECONDS", 0.1)
    handle = TrainerHandle(seconds=60)
    with tempfile.TemporaryDirectory() as folder:
        async with handle.serve(Path(folder, "socket")):
            yield handle, SupervisorClient(f"{folder}/socket")


async def test_a_command_stands_until_it_is_done_and_an_update_until_it_is_granted(wire):
    handle, trainer = wire
    assert (await asyncio.to_thread(trainer.poll)).kind == "wait"
    training = asyncio.create_task(handle.train(COMMAND))
    assert [await asyncio.to_thread(trainer.poll) for _ in range(2)] == [COMMAND, COMMAND]
    await asyncio.to_thread(trainer.report_trained, 3, {"loss": 1.5})
    assert await training == {"loss": 1.5}
    assert (await asyncio.to_thread(trainer.poll)).kind == "wait"
    assert not await asyncio.to_thread(trainer.may_update, 3)
    updating = asyncio.create_task(handle.update(3))
    assert await asyncio.to_thread(trainer.may_update, 3)
    await asyncio.to_thread(trainer.report_updated, 3, "label")
    assert await updating == "label"


async def test_a_trainers_failure_ends_the_wait(wire):
    handle, trainer = wire
    await asyncio.to_thread(trainer.report_failure, "No memory.", "Buy some.")
    with pytest.raises(InfraError, match=r"No memory\.\nFix: Buy some"):
        await handle.hello()


async def test_a_wait_has_a_deadline_and_names_what_it_waits_for():
    with pytest.raises(InfraError, match=r"Waited 0\.01 s for the trainer to train step 3"):
        await TrainerHandle(seconds=0.01).train(COMMAND)
