"""The pool of workers that a transport connects, as they join and are lost."""

import asyncio
import struct
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from appliance.errors import ApplianceError, SandboxError, UserError
from appliance.sandbox.remote.bundles import Bundle
from appliance.sandbox.remote.rpc import RpcPeer
from appliance.sandbox.remote.worker_client import WorkerClient
from appliance.utils.files import MIB
from appliance.utils.progress import Progress
from appliance.utils.run_tag import socket_folder
from appliance.utils.text import one_line, without_credentials

_LONGEST_TEMPORARY_FOLDER = 60
_FIND_SECONDS = 300
_SET_UP_SECONDS = 1800
_STRAGGLER_SECONDS = 30
_NO_MACHINE_SECONDS = 600
_AFFINITY = 1.0
"""A machine that has the image is preferred until it has this many more sandboxes on each core than another."""


class WorkerPool:
    """The workers on other machines. Each that connects is sent our code and the sandbox settings."""

    def __init__(self, code: Bundle, settings: bytes) -> None:
        self.workers: list[WorkerClient] = []
        self.gateway_sockets: list[str] = []
        """The sockets on this machine to which workers may open tunnels."""
        self._early_news: list[str] = []
        self.report: Callable[[str], None] = self._early_news.append
        """Tells the user of machines that join or are lost."""
        self._code = code
        self._settings = settings
        self._failures: dict[str, str] = {}
        self._peers: set[RpcPeer] = set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def run_transport(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path, progress: Progress
    ) -> AsyncIterator[None]:
        """Run a transport during the block, which begins once workers are ready.

        The transport prints how many machines it has found, or why none, and then connects once for each.
        """
        with socket_folder(_LONGEST_TEMPORARY_FOLDER) as folder, log.open("ab") as errors:
            server = await asyncio.start_unix_server(self._join, folder / "pool", limit=MIB)
            pipe = asyncio.subprocess.PIPE
            transport = await asyncio.create_subprocess_exec(
                *command,
                folder / "pool",
                stdin=pipe,
                stdout=pipe,
                stderr=errors,
                env=variables,
                start_new_session=True,
            )
            try:
                count = await _read_worker_count(transport, log)
                await self._wait_for_workers(count, progress)
                yield
            finally:
                server.close()
                self.report = lambda _: None
                for peer in self._peers:
                    peer.close()
                await asyncio.shield(_stop_transport(transport))

    def report_to(self, report: Callable[[str], None]) -> None:
        """Send the news of workers to `report` from now on, beginning with what has happened so far."""
        self.report = report
        for text in self._early_news:
            report(text)

    async def choose_worker(self, content_key: int) -> WorkerClient:
        """Return the least loaded worker, and prefer one that has the image or repository with this key."""
        try:
            async with asyncio.timeout(_NO_MACHINE_SECONDS):
                while not (alive := [worker for worker in self.workers if not worker.peer.lost]):
                    await self._wait_for_change()
        except TimeoutError:
            raise SandboxError(f"Waited {_NO_MACHINE_SECONDS} s for a machine for sandboxes. All are lost.") from None

        def load(worker: WorkerClient) -> float:
            penalty = 0 if content_key in worker.cached else _AFFINITY
            return worker.sandboxes / worker.cpus + penalty

        chosen = min(alive, key=load)
        chosen.cached.add(content_key)
        return chosen

    async def _wait_for_workers(self, count: int, progress: Progress) -> None:
        """Wait until `count` workers are ready or have failed. Once one is ready, the others get little time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SET_UP_SECONDS) as limit:
                while len(self.workers) + len(self._failures) < count:
                    progress(f"Setting up the machines for sandboxes: {len(self.workers)} of {count} are ready")
                    if self.workers:
                        limit.reschedule(asyncio.get_running_loop().time() + _STRAGGLER_SECONDS)
                    await self._wait_for_change()
        if not self.workers:
            causes = "".join(f"\n  {name}: {cause}" for name, cause in list(self._failures.items())[:5])
            raise SandboxError(
                f"No other machine can run sandboxes.{causes or f' Waited {_SET_UP_SECONDS} s.'}",
                "docs/cluster.md says what each needs.",
            )

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Set up the worker behind a new connection, and keep it in the pool until it is lost."""
        name = _safe_line(await reader.readline())
        peer = RpcPeer(name, reader, writer)
        self._peers.add(peer)
        worker = WorkerClient(peer, self.gateway_sockets)
        # The event loop holds only weak references to tasks.
        tasks: list[asyncio.Task[None]] = []
        try:
            async with asyncio.timeout(_SET_UP_SECONDS):
                archive = self._code.archive.read_bytes()
                writer.write(struct.pack(">24sI", self._code.digest.encode(), len(archive)) + archive)
                line = _safe_line(await reader.readline())
                if line != "ready":
                    raise SandboxError(line or "It ended during its set-up.")
                tasks.append(asyncio.create_task(peer.serve()))
                cpus, runtime = await peer.call("begin", self._settings)
            worker.cpus = int(cpus)
            self.workers.append(worker)
            self._failures.pop(name, None)
            self.report(f"{name} runs sandboxes, with {_safe_line(runtime)} on {worker.cpus} cores.")
            self._changed.set()
            tasks.append(asyncio.create_task(worker.watch()))
            await tasks[0]
            self.workers.remove(worker)
            self.report(f"{name} was lost. Its episodes are played again. Machines left: {len(self.workers)}.")
        except (ApplianceError, OSError) as error:
            cause = str(error).removeprefix(f"On {name}: ") or "Its set-up took too long."
            if self._failures.get(name) != cause:
                self.report(f"{name} runs no sandboxes: {cause}")
            self._failures[name] = cause
        finally:
            peer.close()
            self._peers.discard(peer)
            self._changed.set()


def _safe_line(data: bytes) -> str:
    return one_line(without_credentials(data.decode(errors="replace")), 1000)


async def _read_worker_count(transport: asyncio.subprocess.Process, log: Path) -> int:
    assert transport.stdout
    fix = "Check cluster.address or sandbox.swerex. docs/cluster.md says what each needs."
    try:
        line = _safe_line(await asyncio.wait_for(transport.stdout.readline(), _FIND_SECONDS))
    except TimeoutError:
        raise SandboxError(f"Waited {_FIND_SECONDS} s for the list of other machines.", fix) from None
    if not line.isdecimal():
        raise UserError(line or f"The search for other machines failed: {_safe_line(log.read_bytes()[-600:])}", fix)
    return int(line)


async def _stop_transport(transport: asyncio.subprocess.Process) -> None:
    assert transport.stdin
    transport.stdin.close()
    try:
        await asyncio.wait_for(transport.wait(), 30)
    except TimeoutError:
        transport.kill()
