"""What every sandbox runtime offers, and the parts that ours share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar, runtime_checkable

from appliance.errors import InfraError, SandboxError, TaskError
from appliance.records import Task
from appliance.sandbox.client import Limits, Sandbox
from appliance.sandbox.faults import refuse_if_exhausted, refuse_if_unreachable
from appliance.sandbox.runtimes.launcher import Mount
from appliance.utils.text import printable

_INSTALL_SECONDS = 3600
_T = TypeVar("_T")


class Runtime(Protocol):
    def __init__(self, limits: Limits, scratch: Path) -> None:
        """`scratch` is an empty folder that the caller removes afterwards."""

    def open(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        """A fresh sandbox that holds the task's repository. Nothing of it is left after the block."""


@runtime_checkable
class Showing(Protocol):
    """A runtime that can show folders of the host, as agent programs need. A plug-in need not be one."""

    def showing(self, mounts: Sequence[Mount]) -> tuple[Runtime, list[str]]:
        """A runtime whose sandboxes also hold `mounts`, and where each of them lies in those."""


class SingleFlight(Generic[_T]):
    """Does each piece of work once, however many episodes wait for it. Work that failed is tried again."""

    def __init__(self) -> None:
        self._work: dict[Hashable, asyncio.Future[_T]] = {}

    async def get(self, key: Hashable, work: Callable[[], Awaitable[_T]]) -> _T:
        known = self._work.get(key)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            known = self._work[key] = asyncio.ensure_future(work())
        return await asyncio.shield(known)

    def forget(self, key: Hashable) -> _T | None:
        known = self._work.pop(key, None)
        return known.result() if known and known.done() and not known.cancelled() and not known.exception() else None


class AsyncLRU(Generic[_T]):
    """As `SingleFlight`, for work that takes room. Past `kept`, the result that has been idle for longest is discarded."""

    def __init__(self, kept: int, discard: Callable[[_T], None]) -> None:
        self._kept = kept
        self._discard = discard
        self._results: SingleFlight[_T] = SingleFlight()
        self._users: dict[Hashable, int] = {}

    @asynccontextmanager
    async def using(self, key: Hashable, work: Callable[[], Awaitable[_T]]) -> AsyncIterator[_T]:
        self._users[key] = self._users.pop(key, 0) + 1
        try:
            yield await self._results.get(key, work)
        finally:
            self._users[key] -= 1
            if len(self._users) > self._kept and (idle := next((k for k, n in self._users.items() if not n), None)):
                del self._users[idle]
                if old := self._results.forget(idle):
                    await asyncio.to_thread(self._discard, old)


async def install(sandbox: Sandbox, task: Task) -> None:
    what = f"install_command of {task.id}"
    try:
        await set_up_with(sandbox, task.install_command, what)
    except TaskError as error:
        refuse_if_unreachable(error.cause, what)
        # pip says the same of a package that does not exist and of an index that answers with errors.
        nothing_offered = "(from versions: none)" in error.cause and "--no-index" not in task.install_command
        if nothing_offered and (await sandbox.run("python -m pip index versions pip", timeout=120)).exit_code:
            fix = "Check the network and PIP_INDEX_URL, and try again."
            raise InfraError(f"The package index does not answer the {what}.", fix) from error
        raise


async def set_up_with(sandbox: Sandbox, command: str, what: str) -> None:
    done = await sandbox.run(command, timeout=_INSTALL_SECONDS)
    if done.exit_code and sandbox.killed_from_outside:
        raise SandboxError(f"The {what} was killed from outside.", "Check whether the machine is out of memory.")
    if done.exit_code or done.limit:
        refuse_if_exhausted(done.output)
        how = f"passed the {done.limit} limit" if done.limit else f"exited with status {done.exit_code}"
        raise TaskError(f"The {what} {how}:\n{printable(done.output[-2000:])}", "Correct the command.")


def kernel_kills() -> int:
    """How many processes the kernel has killed for memory since the machine started."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("\noom_kill ")[1].split()[0])
    return 0
