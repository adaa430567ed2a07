"""Opens sandboxes for episodes that still wait for their turn, so that they begin at once."""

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
    task: Task
    ready: asyncio.Future[Sandbox | None] = field(default_factory=asyncio.Future)
    holder: asyncio.Task[None] | None = None


_own_reservation: ContextVar[_Reservation | None] = ContextVar("own_order", default=None)


class SandboxPool:
    def __init__(self, runtime: Runtime, most: int) -> None:
        self._runtime = runtime
        self._most = most
        self._orders: list[_Reservation] = []

    @contextmanager
    def reserve(self, task: Task) -> Iterator[None]:
        """The first `open` in this block, by the same asyncio task, gets a sandbox that may have been opened before."""
        self._orders.append(order := _Reservation(task))
        _own_reservation.set(order)
        # An episode that need not wait has taken its order back by then.
        asyncio.get_running_loop().call_soon(self._fill, context=Context())
        try:
            yield
        finally:
            self._withdraw(order)
            if order.holder:
                order.holder.cancel()

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        if (order := _own_reservation.get()) and self._withdraw(order) and order.holder:
            try:
                if sandbox := await order.ready:
                    on_open.get()(sandbox)
                    yield sandbox
                    return
            finally:
                order.holder.cancel()
                await asyncio.wait([order.holder])
        async with self._runtime.headroom(), self._runtime.open(task) as sandbox:
            yield sandbox

    def _withdraw(self, order: _Reservation) -> bool:
        if waiting := order in self._orders:
            self._orders.remove(order)
            asyncio.get_running_loop().call_soon(self._fill, context=Context())
        return waiting

    def _fill(self) -> None:
        for order in self._orders[: self._most]:
            order.holder = order.holder or asyncio.create_task(self._hold(order.task, order.ready))

    async def _hold(self, task: Task, ready: asyncio.Future[Sandbox | None]) -> None:
        """Not given the order, which its cancellation's traceback would keep in a cycle."""
        # After a failure the episode opens its own, and so meets the cause itself if that lasts.
        with suppress(Exception):
            async with self._runtime.headroom(), self._runtime.open(task) as sandbox:
                ready.set_result(sandbox)
                await asyncio.Event().wait()
        if not ready.done():
            ready.set_result(None)
