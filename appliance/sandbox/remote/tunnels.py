"""Tunnels that carry an agent program's connections to the gateway, between a Unix socket on each machine."""

import asyncio
from contextlib import suppress

from appliance.errors import SandboxError
from appliance.sandbox.remote.rpc import RpcPeer

_CHUNK = 1 << 20


class GatewayTunnels:
    """One side's ends of the tunnels over an `RpcPeer`. Both sides know a tunnel by the same key."""

    def __init__(self, peer: RpcPeer) -> None:
        self._peer = peer
        self._writers: dict[bytes, asyncio.StreamWriter] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        peer.register(self._tunnel_data, self._tunnel_closed)

    def add(self, key: bytes, writer: asyncio.StreamWriter) -> None:
        """Write what arrives from the other side for `key` to `writer`."""
        self._writers[key] = writer

    def start_forwarding(self, key: bytes, reader: asyncio.StreamReader) -> None:
        """Send what `reader` gives to the other side, in the background."""
        task = asyncio.create_task(self._forward(key, reader))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    async def _forward(self, key: bytes, reader: asyncio.StreamReader) -> None:
        """Forward until either side hangs up, and then close the other. That is how a generation is cancelled."""
        with suppress(OSError, SandboxError):
            while data := await reader.read(_CHUNK):
                await self._peer.call("tunnel_data", key, data)
        self._peer.notify("tunnel_closed", key)
        await self._tunnel_closed(key)

    async def _tunnel_data(self, key: bytes, data: bytes) -> None:
        if writer := self._writers.get(key):
            with suppress(OSError):
                writer.write(data)
                await writer.drain()

    async def _tunnel_closed(self, key: bytes) -> None:
        if writer := self._writers.pop(key, None):
            writer.close()
