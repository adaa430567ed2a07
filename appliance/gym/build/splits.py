"""Holds tasks out by function, so that no function is fixed in both training and evaluation."""

import hashlib
from collections.abc import Sequence

UNSEEN = "unseen"
"""The split of a project that is held out whole."""
_HELD_OUT = 0.2


def splits(functions: Sequence[Sequence[str]]) -> list[str]:
    """For each task, given what its fix changes. A name's hash decides, so more tasks seldom move the earlier ones."""
    # Functions move between files in a project's history, so only their own names count.
    names = [{each.partition("::")[2] or each for each in task} for task in functions]
    family: dict[str, set[str]] = {}
    for task in names:
        joined = task.union(*(family.get(name, ()) for name in task))
        family |= dict.fromkeys(joined, joined)
    ranks = [_rank(min(family[min(task)])) for task in names]
    usable = sorted(rank for rank in set(ranks) if 2 * ranks.count(rank) <= len(ranks))
    held = {rank for rank in usable if rank < _HELD_OUT} or set(usable[:1])
    if held == set(ranks):
        held = set(usable[:1])
    return ["test" if rank in held else "train" for rank in ranks]


def _rank(name: str) -> float:
    return int(hashlib.sha256(name.encode()).hexdigest()[:8], 16) / 16**8
