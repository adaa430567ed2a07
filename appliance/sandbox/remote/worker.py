"""The worker: it opens sandboxes on its machine for a supervisor elsewhere, over its standard input and output."""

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
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.create import start_local_runtime
from appliance.sandbox.remote.rpc import RpcPeer
from appliance.sandbox.remote.tunnels import GatewayTunnels
from appliance.sandbox.runtime import Mount, SingleFlight
from appliance.sandbox.scratch import gateway_folder, scratch_folder
from appliance.utils.files import MIB, new_folder, open_to_all, raise_open_file_limit, remove_tree
from appliance.utils.locks import file_lock
from appliance.utils.paths import home

_KEPT_BUNDLES = 32
_IDLE_SECONDS = 3600


class _Worker:
    """The handlers that the supervisor's `WorkerClient` calls. Their names are the protocol."""

    def __init__(self, peer: RpcPeer, stack: ExitStack) -> None:
        self._peer = peer
        self._stack = stack
        self._scratch = stack.enter_context(scratch_folder())
        self._sandboxes: dict[bytes, Sandbox] = {}
        self._gateway_folders: SingleFlight[Path] = SingleFlight()
        self._tunnels = GatewayTunnels(peer)
        self._connections = itertools.count()
        peer.register(
            self.begin,
            self.ping,
            self.lacks_bundle,
            self.append_to_bundle,
            self.unpack_bundle,
            self.hold_sandbox,
            self.ask,
            self.interrupt,
        )

    async def begin(self, settings: bytes) -> list[bytes]:
        """Start the local runtime, and return the number of cores and the runtime's name."""
        config = SandboxConfig.model_validate_json(settings)
        self._runtime = await start_local_runtime(config, self._scratch, lambda *_, **__: None)
        return [b"%d" % this_machine().cpus, self._runtime.name.encode()]

    async def ping(self) -> None:
        pass

    async def lacks_bundle(self, digest: bytes) -> list[bytes]:
        """Return the digest if its bundle has to be sent. Otherwise mark the bundle as used, and return nothing."""
        (self._scratch / digest.decode()).unlink(missing_ok=True)
        try:
            os.utime(_bundle_folder(digest.decode()).parent)
        except FileNotFoundError:
            return [digest]
        return []

    async def append_to_bundle(self, digest: bytes, data: bytes) -> None:
        with (self._scratch / digest.decode()).open("ab") as file:
            file.write(data)

    async def unpack_bundle(self, digest: bytes) -> None:
        await asyncio.to_thread(_unpack, self._scratch / digest.decode())

    async def hold_sandbox(self, key: bytes, text: bytes) -> None:
        """Open a sandbox, and keep it until this call is cancelled."""
        request = orjson.loads(text)
        runtime = self._runtime
        repository = _bundle_folder(request["repository"]) if "repository" in request else None
        fields = request["task"]
        fields["hidden_paths"] = tuple(fields["hidden_paths"])
        task = Task(**fields, problem="", repo_path=repository)
        if request["mounts"]:
            mounts = [Mount(await self._mount_source(source), target) for target, source in request["mounts"].items()]
            runtime, targets = runtime.with_mounts(mounts)
            # The supervisor has told the agent that they lie where it asked for them.
            if not runtime.shows_folders or targets != list(request["mounts"]):
                raise UserError("An agent program needs an isolating runtime here, or proot.", "Set sandbox.runtime.")
        async with self._runtime.headroom(), runtime.open(task) as sandbox:
            self._sandboxes[key] = sandbox
            try:
                self._peer.notify("opened", key, *sandbox.export_state())
                await asyncio.Event().wait()
            finally:
                del self._sandboxes[key]

    async def ask(self, key: bytes, seconds: bytes, *parts: bytes) -> list[bytes]:
        return await self._sandboxes[key].channel.ask(parts, float(seconds))

    async def interrupt(self, key: bytes) -> None:
        self._sandboxes[key].channel.interrupt()

    async def _mount_source(self, source: str | int) -> Path:
        """Return the local folder for a bundle's digest, or for the index of a gateway socket."""
        if isinstance(source, str):
            return _bundle_folder(source)
        return await self._gateway_folders.get(source, partial(self._open_gateway_socket, source))

    async def _open_gateway_socket(self, number: int) -> Path:
        """Listen on a socket that tunnels to the supervisor's socket `number`, and return its folder."""

        async def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            key = b"%d" % next(self._connections)
            self._tunnels.add(key, writer)
            try:
                await self._peer.call("connect", key, b"%d" % number)
            except SandboxError:
                writer.close()
            self._tunnels.start_forwarding(key, reader)

        folder = self._stack.enter_context(gateway_folder())
        await asyncio.start_unix_server(on_connection, folder / "socket", limit=MIB, backlog=4096)
        (folder / "socket").chmod(0o666)
        return folder


def _bundle_folder(digest: str) -> Path:
    return home() / "cache/parcels" / digest / "files"


def _unpack(file: Path) -> None:
    final = _bundle_folder(file.name).parent
    with file_lock(final.parent / "lock", "another worker to unpack a folder"), tarfile.open(file) as archive:
        if not final.is_dir():
            with new_folder(final) as folder:
                (folder / "files").mkdir()
                extract(archive, folder / "files", str)
                open_to_all(folder)
        _remove_idle_bundles(final.parent)
    file.unlink()


def _remove_idle_bundles(folder: Path) -> None:
    """Remove old bundles, since each commit of a repository is one of its own.

    One that was asked for lately stays, because it may be about to be opened.
    """
    used = {bundle: bundle.stat().st_mtime for bundle in folder.iterdir() if bundle.is_dir()}
    for bundle in sorted(used, key=used.__getitem__)[:-_KEPT_BUNDLES]:
        if time.time() - used[bundle] > _IDLE_SECONDS:
            remove_tree(bundle.rename(bundle.with_name(f".{bundle.name}.old")))


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(MIB)
    # What we start must neither read the supervisor's messages nor write into ours.
    source = os.fdopen(os.dup(0), "rb", 0)
    sink = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
    transport, protocol = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, sink)
    writer = asyncio.StreamWriter(transport, protocol, None, loop)
    peer = RpcPeer("the supervisor", reader, writer)
    with ExitStack() as stack:
        _Worker(peer, stack)
        await peer.serve()


def main() -> None:
    raise_open_file_limit()
    asyncio.new_event_loop().run_until_complete(_serve())
    # A download may still be busy in its thread.
    os._exit(0)
