"""Running a container tool on the host."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress

from appliance.errors import SandboxError
from appliance.utils.text import one_line, without_credentials


async def output_of(
    *command: str, seconds: float = 120, stdin: bytes = b"", environment: Mapping[str, str] | None = None
) -> bytes:
    """Raises `SandboxError` with the tool's own words if it fails."""
    pipe, name = asyncio.subprocess.PIPE, f"{os.path.basename(command[0])} {command[1]}"
    # asyncio can wait for ever for a process whose start it has cancelled, so a start always runs to its end.
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd="/", start_new_session=True
        )
    )
    try:
        process = await asyncio.shield(starting)
        async with asyncio.timeout(seconds):
            output, said = await process.communicate(stdin)
    except TimeoutError:
        raise SandboxError(f"Waited {seconds:g} s for `{name}`.") from None
    except OSError as error:
        raise SandboxError(f"Cannot start {command[0]}: {error}") from error
    finally:
        await asyncio.shield(_end(starting))
    if process.returncode:
        raise SandboxError(
            f"`{name}` failed: {one_line(without_credentials(said.decode(errors='replace')[-800:]), 800)}"
        )
    return output


async def _end(starting: asyncio.Future[asyncio.subprocess.Process]) -> None:
    with suppress(OSError):
        if (process := await starting).returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
