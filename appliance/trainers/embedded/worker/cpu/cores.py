"""Shares the CPU's cores between the sampler and the optimizer, and gives each of them two lanes.

A lane is a thread that runs whole forward passes. PyTorch's own threads split one operation, which gains little on
operations as small as ours. Two forward passes side by side, with half the threads each, keep the cores busy.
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
_busy_lanes: dict[str, set[int]] = {}
"""For each owner that is working now, the lanes that it has in use."""
_pools: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(_LANES))
_this_thread = threading.local()


@contextmanager
def claim_share(owner: str) -> Iterator[None]:
    """Give the calling thread an equal share of the cores during the block. `owner` names it among the others."""
    _this_thread.owner = owner
    _busy_lanes[owner] = set()
    # Attention's gradients are full of numbers too small to matter, and such numbers are many times slower.
    torch.set_flush_denormal(True)
    try:
        rebalance()
        yield
    finally:
        torch.set_flush_denormal(False)
        del _busy_lanes[owner]


def rebalance() -> None:
    """Set PyTorch's threads to the caller's share. With more threads than cores, each product waits for the slowest."""
    lanes_in_use = max(1, len(_busy_lanes.get(_owner(), ())))
    threads = max(1, _cores_per_owner() // lanes_in_use)
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def lane_count() -> int:
    """How many items `map_in_lanes` would work on at once. Work that is in a lane already is not split again."""
    owner = _owner()
    if owner not in _busy_lanes or _busy_lanes[owner]:
        return 1
    return min(_LANES, _cores_per_owner())


def map_in_lanes(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Return `work` of each item. The items are begun in order, so the largest should come first."""
    lanes = min(lane_count(), len(items))
    if lanes < 2:
        return [work(item) for item in items]
    owner = _owner()
    with_gradients = torch.is_grad_enabled()
    waiting = deque(enumerate(items))
    results: dict[int, _Result] = {}

    def run_lane(lane: int) -> None:
        _this_thread.owner = owner
        torch.set_flush_denormal(True)
        try:
            while numbered_item := _pop(waiting):
                index, item = numbered_item
                rebalance()
                with torch.set_grad_enabled(with_gradients):
                    results[index] = work(item)
        finally:
            waiting.clear()
            _busy_lanes[owner].discard(lane)

    _busy_lanes[owner].update(range(lanes))
    futures = [_pools[owner].submit(run_lane, lane) for lane in range(lanes)]
    for future in wait(futures).done:
        future.result()
    return [results[index] for index in range(len(items))]


def _pop(waiting: deque[_Item]) -> _Item | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def _owner() -> str:
    return getattr(_this_thread, "owner", "")


def _cores_per_owner() -> int:
    return max(1, _CORES // max(1, len(_busy_lanes)))
