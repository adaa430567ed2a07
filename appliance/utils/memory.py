"""When a long-lived process looks for garbage, and how it gives memory back."""

import asyncio
import ctypes
import gc
import time

_LEAST_SECONDS, _SHARE_OF_TIME = 10, 0.001


def return_free_memory() -> None:
    """glibc keeps what a program has freed, in pieces that its next work may not be able to use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


async def collect_rarely() -> None:
    """Takes over Python's full collections until it is cancelled. Young objects are collected as ever.

    Python counts objects, and with hundreds of long requests under way it stops for half a second in every seven.
    """
    usual = gc.get_threshold()
    # What is there now is modules and set-up, which last.
    gc.freeze()
    gc.set_threshold(*usual[:2], 2**31 - 1)
    try:
        took = 0.0
        while True:
            await asyncio.sleep(max(_LEAST_SECONDS, took / _SHARE_OF_TIME))
            began = time.thread_time()
            garbage, alive = gc.collect(), len(gc.get_objects())
            # Only what stays counts. Else more garbage would mean a longer wait, and that yet more garbage.
            took = (time.thread_time() - began) * alive / (alive + garbage)
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
