"""Memory upkeep for long-lived processes: pacing full garbage collections, and returning freed memory."""

import asyncio
import ctypes
import gc
import time

_TRIM_SECONDS = 5
_SHORTEST_INTERVAL_SECONDS = 10
_SHARE_OF_TIME = 0.001
"""The share of a process's time that full collections may take."""


def return_free_memory() -> None:
    """Give freed heap memory back to the system. glibc would otherwise keep it, in fragments that may never fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class HeapTrimmer:
    """Returns freed memory every few seconds, for a loop that makes large, short-lived tensors on a CPU.

    The heap is full of holes, and in time such tensors would touch them all.
    """

    def __init__(self) -> None:
        self._trimmed_at = time.monotonic()

    def trim_if_due(self) -> None:
        if time.monotonic() - self._trimmed_at > _TRIM_SECONDS:
            self._trimmed_at = time.monotonic()
            return_free_memory()


async def collect_rarely() -> None:
    """Run full garbage collections on a timer, in Python's place, until cancelled. Young objects are unaffected.

    Python schedules them by counting objects. With hundreds of long requests under way, that stalls the event loop
    for half a second in every seven. The interval follows the cost of a collection, since no fixed one suits both
    kinds of run: at a minute, `benchmark long_runs` holds a third more memory.
    """
    usual = gc.get_threshold()
    # What exists now is modules and set-up, which last, so no collection need visit it.
    gc.freeze()
    gc.set_threshold(*usual[:2], 2**31 - 1)
    try:
        live_seconds = 0.0
        while True:
            await asyncio.sleep(max(_SHORTEST_INTERVAL_SECONDS, live_seconds / _SHARE_OF_TIME))
            began = time.thread_time()
            garbage = gc.collect()
            alive = len(gc.get_objects())
            # Count only the time spent on live objects. Otherwise more garbage would mean a longer wait, and a longer
            # wait yet more garbage.
            live_seconds = (time.thread_time() - began) * alive / (alive + garbage)
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
