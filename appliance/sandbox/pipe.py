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
_MAX_PARTS = 3 * MAX_CHANGED_FILES + 8
_MAX_BYTES = 128 * MIB
_ANSWER_SECONDS = 120


class Channel(Protocol):
    """A connection to a guest, on this machine or another."""

    @property
    def pid(self) -> int | None:
        """The guest's process id. It is None once the guest has ended, or if it is on another machine."""

    async def ask(self, parts: Sequence[bytes], seconds: float) -> list[bytes]:
        """Send a request that may take `seconds`, and return the answer. Raises `SandboxError` if the guest is gone."""

    def interrupt(self) -> None:
        """End the running command, as its own time limit would."""


def encode_message(number: int, parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f">II{len(parts)}I", number, len(parts), *map(len, parts)), *parts])


async def read_message(stream: asyncio.StreamReader) -> tuple[int, list[bytes]]:
    """Read one message's number and parts. There are no parts if the stream has ended or is malformed."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        number, count = struct.unpack(">II", await stream.readexactly(8))
        if count <= _MAX_PARTS:
            sizes = struct.unpack(f">{count}I", await stream.readexactly(4 * count))
            if sum(sizes) <= _MAX_BYTES:
                return number, [await stream.readexactly(size) for size in sizes]
    return 0, []


class GuestPipe:
    """A `Channel` over the standard input and output of a guest on this machine."""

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
            self._process.stdin.write(encode_message(self._number, parts))
            # A cancelled caller must not leave half an answer in the pipe, so the reading goes on without it.
            self._answer = asyncio.create_task(self._receive(self._answer))
            limit = seconds + _ANSWER_SECONDS
            try:
                async with asyncio.timeout(limit):
                    answer = await asyncio.shield(self._answer)
            except TimeoutError:
                raise SandboxError(f"Waited {limit:g} s for the sandbox to {parts[0].decode()}.") from None
        if not answer:
            raise SandboxError(f"The sandbox ended: {await self._exit_reason()}")
        return answer

    def interrupt(self) -> None:
        assert self._process.stdin
        # Any input ends the running command, and an empty message gets no answer.
        self._process.stdin.write(encode_message(0, []))

    async def _receive(self, earlier: asyncio.Task[list[bytes]] | None) -> list[bytes]:
        if earlier:
            await earlier
        assert self._process.stdout
        _, parts = await read_message(self._process.stdout)
        return parts

    async def _exit_reason(self) -> str:
        assert self._process.stderr
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                stderr_text = one_line((await self._process.stderr.read(4096)).decode(errors="replace"), 600)
                return stderr_text or f"exit status {await self._process.wait()}"
        return "its answer was malformed"
