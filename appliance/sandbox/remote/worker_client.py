"""Our end of the line to one station."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import orjson

from appliance.errors import SandboxError
from appliance.sandbox.client import Limits, Sandbox, on_open
from appliance.sandbox.remote.bundles import Bundle
from appliance.sandbox.remote.rpc import RpcPeer
from appliance.sandbox.remote.tunnels import Tunnels
from appliance.sandbox.runtime import SingleFlight
from appliance.utils.files import MIB

_PING_SECONDS, _SILENT_SECONDS = 5, 90


@dataclass(frozen=True)
class _Line:
    peer: RpcPeer
    key: bytes
    pid: int | None = None

    async def ask(self, parts: Sequence[bytes], seconds: float) -> list[bytes]:
        return await self.peer.call("ask", self.key, str(seconds).encode(), *parts)

    def interrupt(self) -> None:
        self.peer.tell("interrupt", self.key)


class WorkerClient:
    def __init__(self, peer: RpcPeer, doors: Sequence[str]) -> None:
        """`doors` are the only sockets of ours to which it may ask for a connection."""
        self.peer = peer
        self.cpus = 1
        self.sandboxes = 0
        self.knows: set[int] = set()
        """The hashes of the images and repositories that it has been asked for."""
        self._doors = doors
        self._keys = itertools.count()
        self._opening: dict[bytes, asyncio.Future[list[bytes]]] = {}
        self._delivered: SingleFlight[None] = SingleFlight()
        self._tunnels = Tunnels(peer)
        peer.offer(self._opened, self._connect)

    async def watch(self) -> None:
        """Returns once it is lost. A machine that has lost power closes no connection, so it is asked."""
        try:
            while True:
                await asyncio.wait_for(self.peer.call("ping"), _SILENT_SECONDS)
                await asyncio.sleep(_PING_SECONDS)
        except (SandboxError, TimeoutError):
            self.peer.close()
        finally:
            self._tunnels.close()

    async def deliver(self, parcel: Bundle) -> str:
        await self._delivered.get(parcel.digest, partial(self._deliver, parcel))
        return parcel.digest

    @asynccontextmanager
    async def open(self, order: dict[str, object], limits: Limits) -> AsyncIterator[Sandbox]:
        """The sandbox lasts as long as the call that opens it."""
        key = b"%d" % next(self._keys)
        opened = self._opening[key] = asyncio.get_running_loop().create_future()
        holding = asyncio.ensure_future(self.peer.call("hold", key, orjson.dumps(order)))
        try:
            await asyncio.wait([opened, holding], return_when=asyncio.FIRST_COMPLETED)
            sandbox = Sandbox(_Line(self.peer, key), limits)
            sandbox.import_state((opened if opened.done() else holding).result())
            on_open.get()(sandbox)
            yield sandbox
        finally:
            del self._opening[key]
            if not holding.cancel() and not holding.cancelled():
                holding.exception()

    async def _deliver(self, parcel: Bundle) -> None:
        if await self.peer.call("lacks", digest := parcel.digest.encode()):
            with parcel.archive.open("rb") as file:
                while piece := file.read(MIB):
                    await self.peer.call("piece", digest, piece)
            await self.peer.call("unpack", digest)
        # It is asked again next time, since it lets go of what it has not been asked for.
        self._delivered.forget(parcel.digest)

    async def _opened(self, key: bytes, *state: bytes) -> None:
        if key in self._opening:
            self._opening[key].set_result(list(state))

    async def _connect(self, key: bytes, door: bytes) -> None:
        reader, writer = await asyncio.open_unix_connection(self._doors[int(door)])
        self._tunnels.expect(key, writer)
        self._tunnels.carry(key, reader)
