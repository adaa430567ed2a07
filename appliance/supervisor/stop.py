"""Waiting for work in a way that the user's request to stop can interrupt."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

_T = TypeVar("_T")


class Stopped(Exception):
    """The exception that ends a run in good order, as when the user has asked it to stop."""


async def unless_stopped(work: Awaitable[_T], stop: asyncio.Event) -> _T:
    """Return the result of `work`. If `stop` is set first, cancel the work and raise `Stopped`."""
    working = asyncio.ensure_future(work)
    stopping = asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise Stopped
    return working.result()
