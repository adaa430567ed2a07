"""The supervisor's client for one worker."""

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
from appliance.sandbox.remote.tunnels import GatewayTunnels
from appliance.sandbox.runtime import SingleFlight
from appliance.utils.files import MIB

_PING_SECONDS = 5
_SILENT_SECONDS = 90


@dataclass(frozen=True)
class _RemoteChannel:
    """A `Channel` to a guest on a worker's machine."""

    peer: RpcPeer
    key: bytes
    pid: int | None = None

    async def ask(self, parts: Sequence[bytes], seconds: float) -> list[bytes]:
        return await self.peer.call("ask", self.key, str(seconds).encode(), *parts)

    def interrupt(self) -> None:
        self.peer.notify("interrupt", self.key)


class WorkerClient:
    """A worker as the pool sees it: its load, and the calls that send it bundles and open sandboxes."""

    def __init__(self, peer: RpcPeer, gateway_sockets: Sequence[str]) -> None:
        """`gateway_sockets` are the only sockets of ours to which the worker may ask for a connection."""
        self.peer = peer
        self.cpus = 1
        self.sandboxes = 0
        self.cached: set[int] = set()
        """The hashes of the images and repositories that it has been asked for."""
        self._gateway_sockets = gateway_sockets
        self._keys = itertools.count()
        self._opening: dict[bytes, asyncio.Future[list[bytes]]] = {}
        self._delivered: SingleFlight[None] = SingleFlight()
        self._tunnels = GatewayTunnels(peer)
        peer.register(self._opened, self._connect)

    async def watch(self) -> None:
        """Ping the worker until it is lost. A machine that has lost power closes no connection."""
        try:
            while True:
                await asyncio.wait_for(self.peer.call("ping"), _SILENT_SECONDS)
                await asyncio.sleep(_PING_SECONDS)
        except (SandboxError, TimeoutError):
            self.peer.close()
        finally:
            self._tunnels.close()

    async def deliver(self, bundle: Bundle) -> str:
        """Send a bundle unless the worker has it, and return its digest."""
        await self._delivered.get(bundle.digest, partial(self._deliver, bundle))
        return bundle.digest

    @asynccontextmanager
    async def open(self, request: dict[str, object], limits: Limits) -> AsyncIterator[Sandbox]:
        """Open a sandbox on the worker. It lasts as long as the call of `hold_sandbox`."""
        key = b"%d" % next(self._keys)
        opened = self._opening[key] = asyncio.get_running_loop().create_future()
        holding = asyncio.ensure_future(self.peer.call("hold_sandbox", key, orjson.dumps(request)))
        try:
            await asyncio.wait([opened, holding], return_when=asyncio.FIRST_COMPLETED)
            sandbox = Sandbox(_RemoteChannel(self.peer, key), limits)
            # If the call ended first, its result raises the reason.
            state = opened.result() if opened.done() else holding.result()
            sandbox.import_state(state)
            on_open.get()(sandbox)
            yield sandbox
        finally:
            del self._opening[key]
            if not holding.cancel() and not holding.cancelled():
                # Otherwise asyncio would log an exception that nobody retrieved.
                holding.exception()

    async def _deliver(self, bundle: Bundle) -> None:
        digest = bundle.digest.encode()
        if await self.peer.call("lacks_bundle", digest):
            with bundle.archive.open("rb") as file:
                while piece := file.read(MIB):
                    await self.peer.call("append_to_bundle", digest, piece)
            await self.peer.call("unpack_bundle", digest)
        # The worker is asked again next time, since it removes the bundles that nobody asks for.
        self._delivered.forget(bundle.digest)

    async def _opened(self, key: bytes, *state: bytes) -> None:
        if key in self._opening:
            self._opening[key].set_result(list(state))

    async def _connect(self, key: bytes, socket_index: bytes) -> None:
        reader, writer = await asyncio.open_unix_connection(self._gateway_sockets[int(socket_index)])
        self._tunnels.add(key, writer)
        self._tunnels.start_forwarding(key, reader)
