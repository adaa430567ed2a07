"""Connections from an agent program to the gateway, carried between a Unix socket at each end."""

import asyncio
from contextlib import suppress

from appliance.errors import SandboxError
from appliance.sandbox.remote.rpc import RpcPeer

_CHUNK = 1 << 20


class Tunnels:
    def __init__(self, peer: RpcPeer) -> None:
        self._peer = peer
        self._ends: dict[bytes, asyncio.StreamWriter] = {}
        self._carrying: set[asyncio.Task[None]] = set()
        peer.offer(self._carried, self._hung_up)

    def expect(self, key: bytes, writer: asyncio.StreamWriter) -> None:
        self._ends[key] = writer

    def carry(self, key: bytes, reader: asyncio.StreamReader) -> None:
        self._carrying.add(work := asyncio.create_task(self._carry(key, reader)))
        work.add_done_callback(self._carrying.discard)

    def close(self) -> None:
        for end in self._ends.values():
            end.close()

    async def _carry(self, key: bytes, reader: asyncio.StreamReader) -> None:
        """When either side hangs up, so does the other: that is how a generation is cancelled."""
        with suppress(OSError, SandboxError):
            while data := await reader.read(_CHUNK):
                await self._peer.call("carried", key, data)
        self._peer.tell("hung_up", key)
        await self._hung_up(key)

    async def _carried(self, key: bytes, data: bytes) -> None:
        if end := self._ends.get(key):
            with suppress(OSError):
                end.write(data)
                await end.drain()

    async def _hung_up(self, key: bytes) -> None:
        if end := self._ends.pop(key, None):
            end.close()
