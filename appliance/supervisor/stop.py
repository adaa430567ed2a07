"""Waiting for work, unless the user stops the run first."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

_T = TypeVar("_T")


class Stopped(Exception):
    """The user asked the run to stop."""


async def unless_stopped(work: Awaitable[_T], stop: asyncio.Event) -> _T:
    task, asked = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
    finally:
        asked.cancel()
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        raise Stopped
    return task.result()
