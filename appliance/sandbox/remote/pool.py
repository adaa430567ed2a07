"""The machines that a carrier brings, as they come and go."""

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
_FIND_SECONDS, _SET_UP_SECONDS, _STRAGGLER_SECONDS, _NO_MACHINE_SECONDS = 300, 1800, 30, 600
_AFFINITY = 1.0
"""A machine that has the image is preferred until it has this many more sandboxes on each core than another."""


class WorkerPool:
    def __init__(self, code: Bundle, settings: bytes) -> None:
        self.machines: list[WorkerClient] = []
        self.doors: list[str] = []
        self._news: list[str] = []
        self.tell: Callable[[str], None] = self._news.append
        """Hears of machines that come and go."""
        self._code, self._settings = code, settings
        self._failures: dict[str, str] = {}
        self._peers: set[RpcPeer] = set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def carried_by(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path, progress: Progress
    ) -> AsyncIterator[None]:
        """The carrier prints how many machines it has found, or why none, and then connects once for each."""
        with socket_folder(_LONGEST_TEMPORARY_FOLDER) as folder, log.open("ab") as errors:
            server = await asyncio.start_unix_server(self._join, folder / "fleet", limit=MIB)
            pipe = asyncio.subprocess.PIPE
            carrier = await asyncio.create_subprocess_exec(
                *command,
                folder / "fleet",
                stdin=pipe,
                stdout=pipe,
                stderr=errors,
                env=variables,
                start_new_session=True,
            )
            try:
                await self._gather(await _found(carrier, log), progress)
                yield
            finally:
                server.close()
                self.tell = lambda _: None
                for peer in self._peers:
                    peer.close()
                await asyncio.shield(_end(carrier))

    def report_to(self, tell: Callable[[str], None]) -> None:
        """Beginning with what has happened so far."""
        self.tell = tell
        for text in self._news:
            tell(text)

    async def machine_for(self, what: int) -> WorkerClient:
        try:
            async with asyncio.timeout(_NO_MACHINE_SECONDS):
                while not (alive := [each for each in self.machines if not each.peer.lost]):
                    await self._change()
        except TimeoutError:
            raise SandboxError(f"Waited {_NO_MACHINE_SECONDS} s for a machine for sandboxes. All are lost.") from None
        chosen = min(alive, key=lambda each: each.sandboxes / each.cpus + _AFFINITY * (what not in each.knows))
        chosen.knows.add(what)
        return chosen

    async def _gather(self, count: int, progress: Progress) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SET_UP_SECONDS) as limit:
                while len(self.machines) + len(self._failures) < count:
                    progress(f"Setting up the machines for sandboxes: {len(self.machines)} of {count} are ready")
                    if self.machines:
                        limit.reschedule(asyncio.get_running_loop().time() + _STRAGGLER_SECONDS)
                    await self._change()
        if not self.machines:
            causes = "".join(f"\n  {name}: {cause}" for name, cause in list(self._failures.items())[:5])
            raise SandboxError(
                f"No other machine can run sandboxes.{causes or f' Waited {_SET_UP_SECONDS} s.'}",
                "docs/cluster.md says what each needs.",
            )

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        name = _line(await reader.readline())
        self._peers.add(peer := RpcPeer(name, reader, writer))
        machine, work = WorkerClient(peer, self.doors), list[asyncio.Task[None]]()
        try:
            async with asyncio.timeout(_SET_UP_SECONDS):
                archive = self._code.archive.read_bytes()
                writer.write(struct.pack(">24sI", self._code.digest.encode(), len(archive)) + archive)
                if (said := _line(await reader.readline())) != "ready":
                    raise SandboxError(said or "It ended during its set-up.")
                work.append(asyncio.create_task(peer.serve()))
                cpus, runtime = await peer.call("begin", self._settings)
            machine.cpus = int(cpus)
            self.machines.append(machine)
            self._failures.pop(name, None)
            self.tell(f"{name} runs sandboxes, with {_line(runtime)} on {machine.cpus} cores.")
            self._changed.set()
            work.append(asyncio.create_task(machine.watch()))
            await work[0]
            self.machines.remove(machine)
            self.tell(f"{name} was lost. Its episodes are played again. Machines left: {len(self.machines)}.")
        except (ApplianceError, OSError) as error:
            cause = str(error).removeprefix(f"On {name}: ") or "Its set-up took too long."
            if self._failures.get(name) != cause:
                self.tell(f"{name} runs no sandboxes: {cause}")
            self._failures[name] = cause
        finally:
            peer.close()
            self._peers.discard(peer)
            self._changed.set()


def _line(data: bytes) -> str:
    return one_line(without_credentials(data.decode(errors="replace")), 1000)


async def _found(carrier: asyncio.subprocess.Process, log: Path) -> int:
    assert carrier.stdout
    fix = "Check cluster.address or sandbox.swerex. docs/cluster.md says what each needs."
    try:
        said = _line(await asyncio.wait_for(carrier.stdout.readline(), _FIND_SECONDS))
    except TimeoutError:
        raise SandboxError(f"Waited {_FIND_SECONDS} s for the list of other machines.", fix) from None
    if not said.isdecimal():
        raise UserError(said or f"The search for other machines failed: {_line(log.read_bytes()[-600:])}", fix)
    return int(said)


async def _end(carrier: asyncio.subprocess.Process) -> None:
    assert carrier.stdin
    carrier.stdin.close()
    try:
        await asyncio.wait_for(carrier.wait(), 30)
    except TimeoutError:
        carrier.kill()
