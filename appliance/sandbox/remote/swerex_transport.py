"""`python -m appliance.sandbox.remote.swerex_transport SERVER... SOCKET`: one station behind each SWE-ReX server. See file_stream.py."""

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
from appliance.utils.text import one_line

TOKEN_VARIABLE = "APPLIANCE_SWEREX_TOKEN"
_CHUNK, _UNCONFIRMED = 1 << 20, 1 << 14
_QUICK_SECONDS, _SLOW_SECONDS, _ALIVE_SECONDS = 0.002, 0.05, 30
_ANSWER_SECONDS, _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 60, 30, 1800
_PAUSES = (0.1, 0.4, 1.5, 3.0, 5.0)
"""The seconds between the tries of one request. They cover a tunnel that reconnects."""
_GIVE_UP_SECONDS = 90
"""No try begins later than this, since by then the run has taken the machine for lost."""
_STOP_SECONDS = 10
"""The supervisor gives us 30 s to end, in which a rented machine must also be given back."""
_MODAL: dict[str, Any] = {
    "image": "python:3.12",
    "startup_timeout": 600.0,
    "deployment_timeout": 24 * 3600.0,
    "modal_sandbox_kwargs": {"cpu": 8.0, "memory": 32 * 1024},
}


class _BadAnswer(SandboxError):
    """A request failed in a way that may pass."""

    def __init__(self, cause: str, sent: bool = True) -> None:
        super().__init__(cause)
        self.sent = sent
        """Whether the server may have carried the request out."""


class _Server:
    """SWE-ReX's own client opens a connection for each request, and we make hundreds in a second."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url = http, url.rstrip("/")
        self._folder = ""
        self._numbers = itertools.count()
        self._read = self._confirmed = 0
        self._pause = _QUICK_SECONDS
        self._accepted = self._lost = False
        self.spoke = False
        """Whether the station has said anything."""

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._folder = (await self._execute("mktemp", "-d", "-t", "appliance-station-XXXXXXXX")).strip()
        try:
            for name in ("bootstrap.py", "file_stream.py"):
                await self._write(name, Path(__file__).with_name(name).read_text())
            await self._execute("python3", "-I", f"{self._folder}/file_stream.py", self._folder)
            both = [asyncio.create_task(self._downwards(reader)), asyncio.create_task(self._upwards(writer))]
            try:
                (await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
            finally:
                for each in both:
                    each.cancel()
        finally:
            with suppress(SandboxError, TimeoutError):
                await _to_its_end(asyncio.wait_for(self._write("stop", ""), _STOP_SECONDS))

    async def _downwards(self, reader: asyncio.StreamReader) -> None:
        while True:
            try:
                if not (data := await asyncio.wait_for(reader.read(_CHUNK), _ALIVE_SECONDS)):
                    return
            except TimeoutError:
                data = b""
            await self._send(data)

    async def _upwards(self, writer: asyncio.StreamWriter) -> None:
        while True:
            place, ended, text = (await self._post("read_file", path=f"{self._folder}/out"))["content"].split(" ")
            if data := base64.b64decode(text)[self._read - int(place) :]:
                self._read, self._pause, self.spoke = self._read + len(data), _QUICK_SECONDS, True
                writer.write(data)
                await writer.drain()
            if int(ended):
                return
            if self._read - self._confirmed > _UNCONFIRMED:
                await self._send(b"")
            await asyncio.sleep(self._pause)
            self._pause = min(1.5 * self._pause, _SLOW_SECONDS)

    async def _send(self, data: bytes) -> None:
        self._confirmed, self._pause = self._read, _QUICK_SECONDS
        await self._write(f"in-{next(self._numbers)}", f"{self._read} {base64.b64encode(data).decode()}\n")

    async def _write(self, name: str, content: str) -> None:
        await self._post("write_file", path=f"{self._folder}/{name}", content=content)

    async def _execute(self, *command: str) -> str:
        return str((await self._post("execute", command=command, timeout=30, check=True))["stdout"])

    async def _post(self, route: str, **body: object) -> Any:
        """The answer to a request, which is tried again where that cannot make anything happen twice.

        Reading changes nothing. The station takes each numbered file once, however often it is written.
        A command is sent again only if it never left this machine.
        """
        pauses = iter(() if self._lost else _PAUSES)
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        while True:
            try:
                return await self._post_once(route, body)
            except _BadAnswer as error:
                pause = next(pauses, None) if time.monotonic() < deadline else None
                if pause is None or (route == "execute" and error.sent):
                    self._lost = pause is None
                    raise
            await asyncio.sleep(pause)

    async def _post_once(self, route: str, body: dict[str, object]) -> Any:
        try:
            async with self._http.post(f"{self._url}/{route}", json=body, allow_redirects=False) as response:
                if response.status == 200:
                    self._accepted = True
                    return await response.json()
                said = one_line(await response.text(errors="replace"), 300)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = f"The SWE-ReX server does not answer: {str(error) or 'it timed out'}"
            raise _BadAnswer(cause, sent=not isinstance(error, aiohttp.ClientConnectorError)) from None
        # SWE-ReX 1.4 answers a wrong token with 500. Once it has taken the token, a 500 is a tunnel's.
        if response.status in (401, 403) or "API Key" in said or (response.status == 500 and not self._accepted):
            raise SandboxError(f"The server refuses us ({response.status}). Check {TOKEN_VARIABLE}.")
        cause = f"The server answered /{route} with {response.status}: {said}"
        # With 511 SWE-ReX itself reports that it tried and failed.
        raise SandboxError(cause) if response.status == 511 else _BadAnswer(cause)


@asynccontextmanager
async def _located(server: str) -> AsyncIterator[tuple[str, str]]:
    """Its address and its token."""
    if not server.startswith("modal"):
        yield server, os.environ.get(TOKEN_VARIABLE, "").strip()
        return
    from swerex.deployment.modal import ModalDeployment
    from swerex.exceptions import DeploymentNotStartedError

    deployment = await asyncio.to_thread(ModalDeployment, **_MODAL)
    try:
        await deployment.start()
        yield deployment.runtime._api_url, deployment.runtime._config.auth_token
    finally:
        # SWE-ReX 1.4's `stop` leaves a machine that still runs, and it would be billed for a day.
        with suppress(DeploymentNotStartedError):
            await _to_its_end(deployment.sandbox.terminate.aio())


async def _to_its_end(clean_up: Awaitable[object]) -> None:
    """When a run ends, its sockets and our input close together, so we are cancelled while we clean up."""
    work = asyncio.ensure_future(clean_up)
    try:
        await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise


async def _keep(server: str, path: str) -> None:
    pause, clock = _FIRST_RETRY_SECONDS, asyncio.get_running_loop().time
    while True:
        reader, writer = await asyncio.open_unix_connection(path, limit=_CHUNK)
        writer.write(f"{server}\n".encode())
        began, line = clock(), None
        with closing(writer):
            try:
                async with _located(server) as (url, token):
                    timeout = aiohttp.ClientTimeout(total=_ANSWER_SECONDS)
                    async with aiohttp.ClientSession(headers={"X-API-Key": token}, timeout=timeout) as http:
                        await (line := _Server(http, url)).carry(reader, writer)
            except Exception as error:
                cause = one_line(error.cause if isinstance(error, ApplianceError) else repr(error), 600)
                print(f"{server}: {cause}", file=sys.stderr)
                if not (line and line.spoke):
                    writer.write(f"{cause}\n".encode())
                    with suppress(OSError):
                        await reader.read()
        pause = _FIRST_RETRY_SECONDS if clock() - began > 10 * pause else min(2 * pause, _LAST_RETRY_SECONDS)
        await asyncio.sleep(pause / 2)


async def _main(*words: str) -> None:
    *servers, path = words
    print(len(servers), flush=True)
    os.dup2(2, 1)
    work = [asyncio.create_task(_keep(server, path)) for server in servers]
    await asyncio.to_thread(sys.stdin.read)
    for each in work:
        each.cancel()
    await asyncio.gather(*work, return_exceptions=True)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
