"""Starting and ending the trainer's process."""

import asyncio
import json
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from appliance.errors import InfraError
from appliance.files import write_atomically
from appliance.plan.plan import Plan
from appliance.store.folder import RunFolder
from appliance.supervisor.link import TrainerLink
from appliance.text import one_line

# A socket's path may have 107 bytes, and Ray's own part of it has 64.
_LONGEST_SOCKET_FOLDER = 20
# Giving back many GiB of GPU memory takes a while.
_ORDERLY_SECONDS, _EXIT_SECONDS = 20, 90


@asynccontextmanager
async def running_trainer(plan: Plan, model: Path, folder: RunFolder) -> AsyncIterator[TrainerLink]:
    link = TrainerLink(plan.recipe.train.step_timeout)
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(prefix="appliance-", dir=None if short else "/tmp") as sockets:
        launch = plan.launch(folder.path, model, Path(sockets))
        write_atomically(folder.path / "trainer.json", json.dumps(asdict(launch.settings)))
        (folder.path / "checkpoints").mkdir(exist_ok=True)
        async with link.serving(Path(sockets) / "supervisor.sock"):
            with folder.log("trainer").open("ab") as log:
                process = await asyncio.create_subprocess_exec(
                    *launch.argv, stdin=asyncio.subprocess.PIPE, stdout=log, stderr=log, env=launch.env
                )
            watcher = asyncio.create_task(_report_death(process, link, folder))
            try:
                yield link
            finally:
                watcher.cancel()
                link.stop()
                await _end(process, _ORDERLY_SECONDS if link.polling else 0)


async def _report_death(process: asyncio.subprocess.Process, link: TrainerLink, folder: RunFolder) -> None:
    status = await process.wait()
    resume = f"`appliance resume {folder.name}` goes on from the last checkpoint."
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        cause = "The trainer was killed. The kernel does this when memory runs out."
        link.fail(InfraError(cause, f"Free some memory, or lower model.context. {resume}"))
    else:
        last = folder.log("trainer").read_bytes()[-4000:].decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"The trainer exited with status {status}. Its last line: {one_line(last, 400)}"
        link.fail(InfraError(cause, f"See `appliance logs --trainer`. {resume}"))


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
