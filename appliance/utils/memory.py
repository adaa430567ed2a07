"""Memory upkeep for long-lived processes: pacing full garbage collections, and returning freed memory."""

import asyncio
import ctypes
import gc

_COLLECTION_INTERVAL_SECONDS = 60


def return_free_memory() -> None:
    """Give freed heap memory back to the system. glibc would otherwise keep it, in fragments that may never fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


async def collect_rarely() -> None:
    """Run full garbage collections on a timer, in Python's place, until cancelled. Young objects are unaffected.

    Python schedules them by counting objects. With hundreds of long requests under way, that stalls the event loop
    for half a second in every seven.
    """
    usual = gc.get_threshold()
    # What exists now is modules and set-up, which last, so no collection need visit it.
    gc.freeze()
    gc.set_threshold(*usual[:2], 2**31 - 1)
    try:
        while True:
            await asyncio.sleep(_COLLECTION_INTERVAL_SECONDS)
            gc.collect()
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
