"""Downloads a file whose checksum is known, so that a later try, or a later process, can resume it."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from appliance.errors import InfraError
from appliance.utils.hashing import file_digest
from appliance.utils.progress import Progress
from appliance.utils.retry import TRIES, TransientError, retry_with_progress

Get = Callable[[Mapping[str, str]], AbstractAsyncContextManager[aiohttp.ClientResponse]]
"""Requests the file once, with these headers. It yields a response of status 200, 206 or 416, or else raises."""


@dataclass(frozen=True, kw_only=True)
class RemoteFile:
    """A file on a server: how to request it, and what it must hold."""

    name: str
    """What messages call it."""
    get: Get
    hex_digest: str
    algorithm: str = "sha256"
    most_bytes: int
    """Its size, or a bound on that. No more is read."""
    is_size_exact: bool = True


async def download(
    remote: RemoteFile,
    path: Path,
    *,
    what: str,
    progress: Progress,
    on_bytes: Callable[[int, int], None],
    tries: int = TRIES,
) -> None:
    """Download a file to `path`, going on from what is there, and verify it.

    `what` completes the phrase "Cannot ...". `on_bytes` gets the bytes so far and those to expect, if that is known.
    """

    async def attempt() -> None:
        await _append(remote, path, on_bytes)

    # Twice, since what an earlier process left may be the damaged part.
    for _ in range(2):
        await retry_with_progress(attempt, what, progress, tries, reached=lambda: size_so_far(path))
        if await asyncio.to_thread(file_digest, path, remote.algorithm) == remote.hex_digest:
            return
        path.unlink()
    raise InfraError(
        f"{remote.name} arrived twice with the wrong digest.",
        "The server's copy is damaged, or a proxy changes it. Replace that copy, or try another network.",
    )


def size_so_far(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


async def _append(remote: RemoteFile, path: Path, on_bytes: Callable[[int, int], None]) -> None:
    with path.open("ab") as file:
        done = file.tell()
        if done >= remote.most_bytes:
            return

        def write(chunk: bytes) -> None:
            file.write(chunk)
            file.flush()

        async with remote.get({"Range": f"bytes={done}-"} if done else {}) as response:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
                done = file.truncate(0)
                if response.status != 200:
                    raise TransientError(f"{response.url.host} did not send the range that was asked for")
            total = done + response.content_length if response.content_length else 0
            while done < remote.most_bytes and (chunk := await response.content.read(remote.most_bytes - done)):
                # A busy disk must not hold up the event loop.
                await asyncio.to_thread(write, chunk)
                done += len(chunk)
                on_bytes(done, total)
    if remote.is_size_exact and done < remote.most_bytes:
        raise TransientError(f"it ended after {done} of {remote.most_bytes} bytes")
