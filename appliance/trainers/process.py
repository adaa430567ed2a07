"""Starting and ending the trainer's process."""

import asyncio
import json
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from appliance.machine.gpu_locks import lock_gpus
from appliance.store.folder import RunFolder
from appliance.trainers.base import Plan
from appliance.trainers.handle import TrainerFailure, TrainerHandle, TrainerKilled
from appliance.utils.files import write_atomically
from appliance.utils.run_tag import socket_folder, tag_variables
from appliance.utils.text import one_line

# A socket's path may have 107 bytes, and Ray's own part of it has 64.
_LONGEST_SOCKET_FOLDER = 20
# Giving back many GiB of GPU memory takes a while.
_ORDERLY_SECONDS, _EXIT_SECONDS = 20, 90


@asynccontextmanager
async def running_trainer(plan: Plan, model: Path, folder: RunFolder) -> AsyncIterator[TrainerHandle]:
    link = TrainerHandle(plan.recipe.train.step_timeout)
    with lock_gpus(plan.gpus_to_lock(), folder.name), socket_folder(_LONGEST_SOCKET_FOLDER) as sockets:
        launch = plan.launch(folder.path, model, sockets)
        write_atomically(folder.path / "trainer.json", json.dumps(launch.settings))
        (folder.path / "checkpoints").mkdir(exist_ok=True)
        async with link.serving(sockets / "supervisor.sock"):
            with folder.log("trainer").open("ab") as log:
                # In a session of its own, it outlives a signal to our group for long enough to save.
                process = await asyncio.create_subprocess_exec(
                    *launch.argv,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=launch.env | tag_variables(),
                    start_new_session=True,
                )
            watcher = asyncio.create_task(_report_death(process, link, folder))
            try:
                yield link
            finally:
                watcher.cancel()
                link.stop()
                await _end(process, _ORDERLY_SECONDS if link.polling else 0)


async def _report_death(process: asyncio.subprocess.Process, link: TrainerHandle, folder: RunFolder) -> None:
    status = await process.wait()
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        cause = "The trainer was killed. The kernel does this when memory runs out."
        key = "model.context" if link.training else "train.concurrency or model.context"
        link.fail(TrainerKilled(cause, f"Free some memory, or lower {key}."))
    else:
        with folder.log("trainer").open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 4000))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"The trainer exited with status {status}. Its last line: {one_line(last, 400)}"
        link.fail(TrainerFailure(cause, "See `appliance logs --trainer`."))


async def _end(process: asyncio.subprocess.Process, grace: float) -> None:
    """A trainer that will hear the order to stop gets time to follow it."""
    assert process.stdin
    with suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), grace)
    process.stdin.close()
    try:
        async with asyncio.timeout(_EXIT_SECONDS):
            await process.wait()
    except TimeoutError:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
