"""Starting and ending the trainer's process."""

import asyncio
import json
import os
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
_ORDERLY_SECONDS = 20
_EXIT_SECONDS = 90


@asynccontextmanager
async def running_trainer(plan: Plan, model: Path, folder: RunFolder) -> AsyncIterator[TrainerHandle]:
    """Run the plan's trainer during the block, with its GPUs locked, and yield the handle that commands it."""
    handle = TrainerHandle(plan.recipe.train.step_timeout)
    with lock_gpus(plan.gpus_to_lock(), folder.name), socket_folder(_LONGEST_SOCKET_FOLDER) as sockets:
        launch = plan.launch(folder.path, model, sockets)
        write_atomically(folder.path / "trainer.json", json.dumps(launch.settings))
        (folder.path / "checkpoints").mkdir(exist_ok=True)
        async with handle.serve(sockets / "supervisor.sock"):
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
            watcher = asyncio.create_task(_report_death(process, handle, folder))
            try:
                yield handle
            finally:
                watcher.cancel()
                handle.stop()
                await _end_process(process, _ORDERLY_SECONDS if handle.is_polling else 0)


async def _report_death(process: asyncio.subprocess.Process, handle: TrainerHandle, folder: RunFolder) -> None:
    """Wait for the process to exit, and then fail the handle with the likely cause."""
    status = await process.wait()
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        cause = "The trainer was killed. The kernel does this when memory runs out."
        key = "model.context" if handle.is_training else "train.concurrency or model.context"
        handle.fail(TrainerKilled(cause, f"Free some memory, or lower {key}."))
    else:
        last_line = one_line(_last_line(folder.log("trainer")), 400)
        cause = f"The trainer exited with status {status}. Its last line: {last_line}"
        handle.fail(TrainerFailure(cause, "See `appliance logs --trainer`."))


def _last_line(path: Path) -> str:
    with path.open("rb") as log:
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - 4000))
        return log.read().decode(errors="replace").strip().rpartition("\n")[2]


async def _end_process(process: asyncio.subprocess.Process, grace: float) -> None:
    """Give the trainer `grace` seconds to follow the command to stop. Then close its input, and at last kill it."""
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
