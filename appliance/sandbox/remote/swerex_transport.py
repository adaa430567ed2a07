"""The transport over SWE-ReX: one worker behind each server. file_stream.py describes how the bytes travel.

It runs as `python -m appliance.sandbox.remote.swerex_transport SERVER... SOCKET`.
"""

import asyncio
import base64
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

import aiohttp

from appliance.errors import ApplianceError, SandboxError
from appliance.utils.retry import TransientError, backoff_seconds, retry
from appliance.utils.text import one_line

TOKEN_VARIABLE = "APPLIANCE_SWEREX_TOKEN"
_CHUNK = 1 << 20
_MAX_UNCONFIRMED_BYTES = 1 << 14
_SHORTEST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05
_KEEP_ALIVE_SECONDS = 30
_ANSWER_SECONDS = 60
_FIRST_RESTART_SECONDS = 15
_LONGEST_RESTART_SECONDS = 900
_TRIES = 8
_FIRST_PAUSE_SECONDS = 0.1
"""The tries of one request cover a tunnel that reconnects. They begin quickly, as the machine's sandboxes all wait."""
_GIVE_UP_SECONDS = 90
"""No try begins later than this, since by then the run has taken the machine for lost."""
_STOP_SECONDS = 10
"""The supervisor gives us 30 s to end, in which a rented machine must also be given back."""
_MODAL_OPTIONS: dict[str, Any] = {
    "image": "python:3.12",
    "startup_timeout": 600.0,
    "deployment_timeout": 24 * 3600.0,
    "modal_sandbox_kwargs": {"cpu": 8.0, "memory": 32 * 1024},
}


class _BadAnswer(TransientError):
    """A request failed in a way that may pass."""

    def __init__(self, cause: str, sent: bool = True) -> None:
        super().__init__(cause)
        self.sent = sent
        """Whether the server may have carried the request out."""


class _ServerClient:
    """A client of one SWE-ReX server, which relays a worker's input and output.

    SWE-ReX's own client opens a connection for each request, and we make hundreds in a second.
    """

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http = http
        self._url = url.rstrip("/")
        self._folder = ""
        self._numbers = itertools.count()
        self._received = self._confirmed = 0
        self._poll_seconds = _SHORTEST_POLL_SECONDS
        self._token_accepted = self._lost = False
        self.worker_answered = False
        """Whether any output of the worker has arrived."""

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Start a worker on the server, and relay bytes between it and the pool until either ends."""
        self._folder = (await self._execute("mktemp", "-d", "-t", "appliance-worker-XXXXXXXX")).strip()
        try:
            for name in ("bootstrap.py", "file_stream.py"):
                await self._write(name, Path(__file__).with_name(name).read_text())
            await self._execute("python3", "-I", f"{self._folder}/file_stream.py", self._folder)
            directions = [
                asyncio.create_task(self._send_input(reader)),
                asyncio.create_task(self._receive_output(writer)),
            ]
            try:
                finished, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
                finished.pop().result()
            finally:
                for task in directions:
                    task.cancel()
        finally:
            with suppress(SandboxError, TimeoutError):
                await _finish_despite_cancel(asyncio.wait_for(self._write("stop", ""), _STOP_SECONDS))

    async def _send_input(self, reader: asyncio.StreamReader) -> None:
        while True:
            try:
                data = await asyncio.wait_for(reader.read(_CHUNK), _KEEP_ALIVE_SECONDS)
                if not data:
                    return
            except TimeoutError:
                data = b""
            await self._send(data)

    async def _receive_output(self, writer: asyncio.StreamWriter) -> None:
        while True:
            answer = await self._post("read_file", path=f"{self._folder}/out")
            offset, ended, text = answer["content"].split(" ")
            if data := base64.b64decode(text)[self._received - int(offset) :]:
                self._received += len(data)
                self._poll_seconds = _SHORTEST_POLL_SECONDS
                self.worker_answered = True
                writer.write(data)
                await writer.drain()
            if int(ended):
                return
            if self._received - self._confirmed > _MAX_UNCONFIRMED_BYTES:
                await self._send(b"")
            await asyncio.sleep(self._poll_seconds)
            self._poll_seconds = min(1.5 * self._poll_seconds, _LONGEST_POLL_SECONDS)

    async def _send(self, data: bytes) -> None:
        self._confirmed = self._received
        self._poll_seconds = _SHORTEST_POLL_SECONDS
        await self._write(f"in-{next(self._numbers)}", f"{self._received} {base64.b64encode(data).decode()}\n")

    async def _write(self, name: str, content: str) -> None:
        await self._post("write_file", path=f"{self._folder}/{name}", content=content)

    async def _execute(self, *command: str) -> str:
        return str((await self._post("execute", command=command, timeout=30, check=True))["stdout"])

    async def _post(self, route: str, **body: object) -> Any:
        """Send a request and return its answer. It is tried again where that cannot make anything happen twice.

        Reading changes nothing. The file stream takes each numbered file once, however often it is written.
        A command is sent again only if it never left this machine.
        """
        deadline = time.monotonic() + _GIVE_UP_SECONDS

        async def attempt() -> Any:
            try:
                return await self._post_once(route, body)
            except _BadAnswer as error:
                if route == "execute" and error.sent:
                    raise SandboxError(error.cause) from None
                raise

        async def wait(seconds: float, error: TransientError) -> None:
            if time.monotonic() > deadline:
                raise error
            await asyncio.sleep(seconds)

        try:
            return await retry(attempt, 1 if self._lost else _TRIES, wait, first_pause=_FIRST_PAUSE_SECONDS)
        except TransientError as error:
            self._lost = True
            raise SandboxError(error.cause) from None

    async def _post_once(self, route: str, body: dict[str, object]) -> Any:
        try:
            async with self._http.post(f"{self._url}/{route}", json=body, allow_redirects=False) as response:
                if response.status == 200:
                    self._token_accepted = True
                    return await response.json()
                body_text = one_line(await response.text(errors="replace"), 300)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = f"The SWE-ReX server does not answer: {str(error) or 'it timed out'}"
            raise _BadAnswer(cause, sent=not isinstance(error, aiohttp.ClientConnectorError)) from None
        # SWE-ReX 1.4 answers a wrong token with 500. Once it has taken the token, a 500 is a tunnel's.
        if (
            response.status in (401, 403)
            or "API Key" in body_text
            or (response.status == 500 and not self._token_accepted)
        ):
            raise SandboxError(f"The server refuses us ({response.status}). Check {TOKEN_VARIABLE}.")
        cause = f"The server answered /{route} with {response.status}: {body_text}"
        # With 511 SWE-ReX itself reports that it tried and failed.
        raise SandboxError(cause) if response.status == 511 else _BadAnswer(cause)


@asynccontextmanager
async def _open_server(server: str) -> AsyncIterator[tuple[str, str]]:
    """Yield a server's address and token. For a Modal entry, a machine is rented during the block."""
    if not server.startswith("modal"):
        yield server, os.environ.get(TOKEN_VARIABLE, "").strip()
        return
    from swerex.deployment.modal import ModalDeployment
    from swerex.exceptions import DeploymentNotStartedError

    deployment = await asyncio.to_thread(ModalDeployment, **_MODAL_OPTIONS)
    try:
        await deployment.start()
        yield deployment.runtime._api_url, deployment.runtime._config.auth_token  # noqa: SLF001
    finally:
        # SWE-ReX 1.4's `stop` leaves a machine that still runs, and it would be billed for a day.
        with suppress(DeploymentNotStartedError):
            await _finish_despite_cancel(deployment.sandbox.terminate.aio())


async def _finish_despite_cancel(clean_up: Awaitable[object]) -> None:
    """Await a clean-up to its end, even if we are cancelled meanwhile.

    When a run ends, its sockets and our input close together, so we are cancelled while we clean up.
    """
    task = asyncio.ensure_future(clean_up)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def _keep_connected(server: str, path: str) -> None:
    """Keep a worker on `server` connected to the pool's socket at `path`. A lost one is started again later."""
    failures = 0
    pause = 0.0
    clock = asyncio.get_running_loop().time
    while True:
        reader, writer = await asyncio.open_unix_connection(path, limit=_CHUNK)
        writer.write(f"{server}\n".encode())
        began = clock()
        client = None
        with closing(writer):
            try:
                async with _open_server(server) as (url, token):
                    timeout = aiohttp.ClientTimeout(total=_ANSWER_SECONDS)
                    async with aiohttp.ClientSession(headers={"X-API-Key": token}, timeout=timeout) as http:
                        client = _ServerClient(http, url)
                        await client.relay(reader, writer)
            except Exception as error:
                cause = one_line(error.cause if isinstance(error, ApplianceError) else repr(error), 600)
                print(f"{server}: {cause}", file=sys.stderr)
                if not (client and client.worker_answered):
                    writer.write(f"{cause}\n".encode())
                    with suppress(OSError):
                        await reader.read()
        # A worker that lasted much longer than the pause before it is no sign of a broken server.
        failures = 1 if clock() - began > 20 * pause else failures + 1
        pause = min(backoff_seconds(failures, _FIRST_RESTART_SECONDS), _LONGEST_RESTART_SECONDS)
        await asyncio.sleep(pause)


async def _main(*arguments: str) -> None:
    *servers, path = arguments
    print(len(servers), flush=True)
    os.dup2(2, 1)
    tasks = [asyncio.create_task(_keep_connected(server, path)) for server in servers]
    await asyncio.to_thread(sys.stdin.read)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
