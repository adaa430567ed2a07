"""Shares the processor between the sampler's thread and the optimizer's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CORES = min(len(os.sched_getaffinity(0)), torch.get_num_threads(), 32)
_busy: set[str] = set()


@contextmanager
def working(who: str) -> Iterator[None]:
    _busy.add(who)
    try:
        rebalance()
        yield
    finally:
        _busy.discard(who)


def rebalance() -> None:
    """Set the calling thread's share. With more threads than cores, each product waits for its slowest part."""
    share = max(1, _CORES // max(1, len(_busy)))
    if torch.get_num_threads() != share:
        torch.set_num_threads(share)
