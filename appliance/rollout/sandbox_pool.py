"""The sandbox pool: it opens sandboxes ahead for episodes that wait for a slot, so that they can begin at once."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field

from appliance.records import Task
from appliance.sandbox.client import Sandbox, on_open
from appliance.sandbox.runtime import Runtime


@dataclass(eq=False)
class _Reservation:
    """A waiting episode's claim to a sandbox."""

    task: Task
    ready: asyncio.Future[Sandbox | None] = field(default_factory=asyncio.Future)
    """The sandbox, or None if it could not be opened."""
    holder: asyncio.Task[None] | None = None
    """The asyncio task that keeps the sandbox open. Cancelling it closes the sandbox."""


_own_reservation: ContextVar[_Reservation | None] = ContextVar("own_reservation", default=None)


class SandboxPool:
    """Gives each episode a fresh sandbox. Those of the first `most` waiting episodes are opened ahead."""

    def __init__(self, runtime: Runtime, most: int) -> None:
        self._runtime = runtime
        self._most = most
        self._waiting: list[_Reservation] = []

    @contextmanager
    def reserve(self, task: Task) -> Iterator[None]:
        """Reserve a sandbox for the first `open` that the same asyncio task makes within this block."""
        reservation = _Reservation(task)
        self._waiting.append(reservation)
        _own_reservation.set(reservation)
        # An episode that need not wait has withdrawn its reservation before this callback runs.
        asyncio.get_running_loop().call_soon(self._open_ahead, context=Context())
        try:
            yield
        finally:
            self._withdraw(reservation)
            if reservation.holder:
                reservation.holder.cancel()

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        """Yield the caller's reserved sandbox if it was opened ahead, and otherwise a new one."""
        reservation = _own_reservation.get()
        if reservation and self._withdraw(reservation) and reservation.holder:
            try:
                if sandbox := await reservation.ready:
                    on_open.get()(sandbox)
                    yield sandbox
                    return
            finally:
                reservation.holder.cancel()
                await asyncio.wait([reservation.holder])
        async with self._runtime.headroom(), self._runtime.open(task) as sandbox:
            yield sandbox

    def _withdraw(self, reservation: _Reservation) -> bool:
        """Take a reservation out of the line. Returns whether it was still waiting."""
        if reservation not in self._waiting:
            return False
        self._waiting.remove(reservation)
        asyncio.get_running_loop().call_soon(self._open_ahead, context=Context())
        return True

    def _open_ahead(self) -> None:
        for reservation in self._waiting[: self._most]:
            if not reservation.holder:
                reservation.holder = asyncio.create_task(self._hold(reservation.task, reservation.ready))

    async def _hold(self, task: Task, ready: asyncio.Future[Sandbox | None]) -> None:
        """Open a sandbox, and keep it open until cancelled.

        This is not given the reservation itself, since the cancellation's traceback would keep it in a cycle.
        """
        # After a failure the episode opens its own sandbox, and so meets the cause itself if that lasts.
        with suppress(Exception):
            async with self._runtime.headroom(), self._runtime.open(task) as sandbox:
                ready.set_result(sandbox)
                await asyncio.Event().wait()
        if not ready.done():
            ready.set_result(None)
