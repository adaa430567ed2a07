"""Shares the processor between the sampler and the optimizer, and gives each of them two lanes.

PyTorch's own threads split one operation, which gains little on operations as small as ours. Two forward passes side
by side, with half the threads each, keep the cores busy.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CORES = min(len(os.sched_getaffinity(0)), torch.get_num_threads(), 32)
_LANES = 2
_busy: dict[str, set[int]] = {}
"""Who works, and which of their lanes are in use."""
_pools: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(_LANES))
_this_thread = threading.local()


@contextmanager
def working(who: str) -> Iterator[None]:
    _this_thread.who, _busy[who] = who, set()
    # Attention's gradients are full of numbers too small to matter, and such numbers are many times slower.
    torch.set_flush_denormal(True)
    try:
        rebalance()
        yield
    finally:
        torch.set_flush_denormal(False)
        del _busy[who]


def rebalance() -> None:
    """Set the calling thread's share. With more threads than cores, each product waits for its slowest part."""
    share = max(1, _share() // max(1, len(_busy.get(_who(), ()))))
    if torch.get_num_threads() != share:
        torch.set_num_threads(share)


def lanes() -> int:
    """How many items `spread` would work on at once. Work that is in a lane already does not spread again."""
    return min(_LANES, _share()) if _who() in _busy and not _busy[_who()] else 1


def spread(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """The result for each item. They begin in order, so the largest should come first."""
    if (count := min(lanes(), len(items))) < 2:
        return [work(item) for item in items]
    who, with_gradients, waiting = _who(), torch.is_grad_enabled(), deque(enumerate(items))
    results: dict[int, _Result] = {}

    def lane(number: int) -> None:
        _this_thread.who = who
        torch.set_flush_denormal(True)
        try:
            while entry := _next_of(waiting):
                rebalance()
                with torch.set_grad_enabled(with_gradients):
                    results[entry[0]] = work(entry[1])
        finally:
            waiting.clear()
            _busy[who].discard(number)

    _busy[who].update(range(count))
    for ended in wait([_pools[who].submit(lane, number) for number in range(count)]).done:
        ended.result()
    return [results[index] for index in range(len(items))]


def _next_of(waiting: deque[_Item]) -> _Item | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def _who() -> str:
    return getattr(_this_thread, "who", "")


def _share() -> int:
    return max(1, _CORES // max(1, len(_busy)))
