"""A station opens sandboxes on its machine for a supervisor elsewhere, which holds its standard input and output."""

import asyncio
import itertools
import os
import tarfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import orjson

from appliance.errors import SandboxError, UserError
from appliance.install.archives import extract
from appliance.machine.detect import this_machine
from appliance.recipe import schema
from appliance.records import Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.create import start_local_runtime
from appliance.sandbox.remote.rpc import RpcPeer
from appliance.sandbox.remote.tunnels import Tunnels
from appliance.sandbox.runtime import Mount, SingleFlight
from appliance.sandbox.scratch import gateway_folder, scratch_folder
from appliance.utils.files import MIB, new_folder, open_to_all, raise_open_file_limit, remove_tree
from appliance.utils.locks import locked
from appliance.utils.paths import home

_KEPT_PARCELS, _IDLE_SECONDS = 32, 3600


class _Worker:
    def __init__(self, peer: RpcPeer, stack: ExitStack) -> None:
        self._peer, self._stack = peer, stack
        self._scratch = stack.enter_context(scratch_folder())
        self._sandboxes: dict[bytes, Sandbox] = {}
        self._doors: SingleFlight[Path] = SingleFlight()
        self._tunnels, self._connections = Tunnels(peer), itertools.count()
        peer.offer(self.begin, self.ping, self.lacks, self.piece, self.unpack, self.hold, self.ask, self.interrupt)

    async def begin(self, settings: bytes) -> list[bytes]:
        table = schema.SandboxConfig.model_validate_json(settings)
        self._runtime = await start_local_runtime(table, self._scratch, lambda *_, **__: None)
        return [b"%d" % this_machine().cpus, self._runtime.name.encode()]

    async def ping(self) -> None:
        pass

    async def lacks(self, digest: bytes) -> list[bytes]:
        (self._scratch / digest.decode()).unlink(missing_ok=True)
        try:
            os.utime(_kept(digest.decode()).parent)
        except FileNotFoundError:
            return [digest]
        return []

    async def piece(self, digest: bytes, data: bytes) -> None:
        with (self._scratch / digest.decode()).open("ab") as file:
            file.write(data)

    async def unpack(self, digest: bytes) -> None:
        await asyncio.to_thread(_unpack, self._scratch / digest.decode())

    async def hold(self, key: bytes, text: bytes) -> None:
        """Opens a sandbox, and keeps it until this call is cancelled."""
        order, runtime = orjson.loads(text), self._runtime
        repository = _kept(order["repository"]) if "repository" in order else None
        task = Task(
            **order["task"] | {"hidden_paths": tuple(order["task"]["hidden_paths"])}, problem="", repo_path=repository
        )
        if order["shown"]:
            mounts = [Mount(await self._shown(source), place) for place, source in order["shown"].items()]
            runtime, places = runtime.with_mounts(mounts)
            # The supervisor has told the agent that they lie where it asked for them.
            if not runtime.shows_folders or places != list(order["shown"]):
                raise UserError("An agent program needs an isolating runtime here, or proot.", "Set sandbox.runtime.")
        async with self._runtime.headroom(), runtime.open(task) as sandbox:
            self._sandboxes[key] = sandbox
            try:
                self._peer.tell("opened", key, *sandbox.export_state())
                await asyncio.Event().wait()
            finally:
                del self._sandboxes[key]

    async def ask(self, key: bytes, seconds: bytes, *parts: bytes) -> list[bytes]:
        return await self._sandboxes[key].channel.ask(parts, float(seconds))

    async def interrupt(self, key: bytes) -> None:
        self._sandboxes[key].channel.interrupt()

    async def _shown(self, what: str | int) -> Path:
        return _kept(what) if isinstance(what, str) else await self._doors.get(what, partial(self._door, what))

    async def _door(self, number: int) -> Path:
        async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tunnels.expect(key := b"%d" % next(self._connections), writer)
            try:
                await self._peer.call("connect", key, b"%d" % number)
            except SandboxError:
                writer.close()
            self._tunnels.carry(key, reader)

        folder = self._stack.enter_context(gateway_folder())
        await asyncio.start_unix_server(connected, folder / "socket", limit=MIB, backlog=4096)
        (folder / "socket").chmod(0o666)
        return folder


def _kept(digest: str) -> Path:
    return home() / "cache/parcels" / digest / "files"


def _unpack(file: Path) -> None:
    final = _kept(file.name).parent
    with locked(final.parent / "lock", "another station to unpack a folder"), tarfile.open(file) as archive:
        if not final.is_dir():
            with new_folder(final) as folder:
                (folder / "files").mkdir()
                extract(archive, folder / "files", str)
                open_to_all(folder)
        _remove_idle_parcels(final.parent)
    file.unlink()


def _remove_idle_parcels(folder: Path) -> None:
    """Each commit of a repository is a parcel of its own. One that was asked for lately may be about to be opened."""
    used = {parcel: parcel.stat().st_mtime for parcel in folder.iterdir() if parcel.is_dir()}
    for parcel in sorted(used, key=used.__getitem__)[:-_KEPT_PARCELS]:
        if time.time() - used[parcel] > _IDLE_SECONDS:
            remove_tree(parcel.rename(parcel.with_name(f".{parcel.name}.old")))


async def _serve() -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MIB)
    # What we start must neither read the supervisor's messages nor write into ours.
    source, sink = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
    transport, protocol = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, sink)
    with ExitStack() as stack:
        _Worker(peer := RpcPeer("the supervisor", reader, asyncio.StreamWriter(transport, protocol, None, loop)), stack)
        await peer.serve()


def main() -> None:
    raise_open_file_limit()
    asyncio.new_event_loop().run_until_complete(_serve())
    # A download may still be busy in its thread.
    os._exit(0)
