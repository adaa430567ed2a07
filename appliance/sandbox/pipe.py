"""The pipe to a guest on this machine, and the form of its messages: a number and a list of byte strings."""

import asyncio
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from appliance.errors import SandboxError
from appliance.utils.files import MIB
from appliance.utils.text import one_line

MAX_CHANGED_FILES = 10_000
_MAX_PARTS, _MAX_BYTES = 3 * MAX_CHANGED_FILES + 8, 128 * MIB
_ANSWER_SECONDS = 120


class Channel(Protocol):
    """The way to a guest."""

    @property
    def pid(self) -> int | None:
        """None once it has ended, or if it is on another machine."""

    async def ask(self, parts: Sequence[bytes], seconds: float) -> list[bytes]:
        """Raises `SandboxError` if the guest is gone."""

    def interrupt(self) -> None:
        """Ends the running command as its own time limit would."""


def message(number: int, parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f">II{len(parts)}I", number, len(parts), *map(len, parts)), *parts])


async def next_message(stream: asyncio.StreamReader) -> tuple[int, list[bytes]]:
    """It has no parts if the stream has ended, or holds something else."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        number, count = struct.unpack(">II", await stream.readexactly(8))
        if count <= _MAX_PARTS:
            sizes = struct.unpack(f">{count}I", await stream.readexactly(4 * count))
            if sum(sizes) <= _MAX_BYTES:
                return number, [await stream.readexactly(size) for size in sizes]
    return 0, []


class Pipe:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._number = 0
        self._lock = asyncio.Lock()
        self._answer: asyncio.Task[list[bytes]] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process.returncode is None else None

    async def ask(self, parts: Sequence[bytes], seconds: float) -> list[bytes]:
        async with self._lock:
            assert self._process.stdin
            self._number += 1
            self._process.stdin.write(message(self._number, parts))
            # A cancelled caller must not leave half an answer in the pipe, so the reading goes on without it.
            self._answer = asyncio.create_task(self._receive(self._answer))
            try:
                async with asyncio.timeout(limit := seconds + _ANSWER_SECONDS):
                    answer = await asyncio.shield(self._answer)
            except TimeoutError:
                raise SandboxError(f"Waited {limit:g} s for the sandbox to {parts[0].decode()}.") from None
        if not answer:
            raise SandboxError(f"The sandbox ended: {await self._last_words()}")
        return answer

    def interrupt(self) -> None:
        assert self._process.stdin
        # The guest answers no empty message.
        self._process.stdin.write(message(0, []))

    async def _receive(self, earlier: asyncio.Task[list[bytes]] | None) -> list[bytes]:
        if earlier:
            await earlier
        assert self._process.stdout
        return (await next_message(self._process.stdout))[1]

    async def _last_words(self) -> str:
        assert self._process.stderr
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                said = one_line((await self._process.stderr.read(4096)).decode(errors="replace"), 600)
                return said or f"exit status {await self._process.wait()}"
        return "its answer was malformed"
