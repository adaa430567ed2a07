"""Runs a container tool, or another program, on the host."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from appliance.errors import SandboxError
from appliance.utils.text import one_line, without_credentials


async def run_tool(
    *command: str,
    seconds: float = 120,
    stdin: bytes = b"",
    environment: Mapping[str, str] | None = None,
    user: int | None = None,
) -> bytes:
    """Run a command and return its standard output. A failure raises `SandboxError`, which quotes standard error."""
    pipe = asyncio.subprocess.PIPE
    name = f"{os.path.basename(command[0])} {command[1]}"
    identity: dict[str, Any] = {} if user is None else {"user": user, "group": user, "extra_groups": []}
    # asyncio can wait for ever for a process whose start it has cancelled, so a start always runs to its end.
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd="/", start_new_session=True, **identity
        )
    )
    try:
        process = await asyncio.shield(starting)
        async with asyncio.timeout(seconds):
            output, stderr = await process.communicate(stdin)
    except TimeoutError:
        raise SandboxError(f"Waited {seconds:g} s for `{name}`.") from None
    except OSError as error:
        raise SandboxError(f"Cannot start {command[0]}: {error}") from error
    finally:
        await asyncio.shield(_kill(starting))
    if process.returncode:
        reason = without_credentials(stderr.decode(errors="replace")[-800:])
        raise SandboxError(f"`{name}` failed: {one_line(reason, 800)}")
    return output


async def _kill(starting: asyncio.Future[asyncio.subprocess.Process]) -> None:
    with suppress(OSError):
        process = await starting
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
