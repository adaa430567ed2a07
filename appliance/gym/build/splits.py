"""Holds tasks out by function, so that no function is fixed in both training and evaluation."""

import hashlib
from collections.abc import Sequence

UNSEEN = "unseen"
"""The split of a project that is held out whole."""
_HELD_OUT_SHARE = 0.2


def assign_splits(functions_by_task: Sequence[Sequence[str]]) -> list[str]:
    """Return `train` or `test` for each task, given the functions that its fix changes.

    Tasks that share a function form a family, which gets one split. The hash of a name decides which, so that more
    tasks seldom move the earlier ones.
    """
    # Functions move between files in a project's history, so only their own names count.
    names_by_task = [{function.partition("::")[2] or function for function in task} for task in functions_by_task]
    families: dict[str, set[str]] = {}
    for names in names_by_task:
        family = names.union(*(families.get(name, ()) for name in names))
        families |= dict.fromkeys(family, family)
    ranks = [_hash_to_fraction(min(families[min(names)])) for names in names_by_task]
    # A family with more than half of the tasks is always trained on.
    eligible = sorted(rank for rank in set(ranks) if 2 * ranks.count(rank) <= len(ranks))
    held_out = {rank for rank in eligible if rank < _HELD_OUT_SHARE}
    if not held_out or held_out == set(ranks):
        held_out = set(eligible[:1])
    return ["test" if rank in held_out else "train" for rank in ranks]


def _hash_to_fraction(name: str) -> float:
    return int(hashlib.sha256(name.encode()).hexdigest()[:8], 16) / 16**8
