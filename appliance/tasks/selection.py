"""Choosing among tasks: filters, a held-out part and a limit."""

import fnmatch
import hashlib
from collections.abc import Sequence
from random import Random

from appliance.records import Task


def matching(tasks: Sequence[Task], patterns: Sequence[str]) -> tuple[set[str], list[str]]:
    """The ids of the tasks whose id or repository matches a glob, in any case, and the globs that match nothing."""
    ids: dict[str, list[str]] = {}
    for task in tasks if patterns else ():
        for name in (task.id, task.repo):
            ids.setdefault(name.lower(), []).append(task.id)
    found: set[str] = set()
    idle = []
    for pattern in patterns:
        names = [pattern.lower()] if pattern.lower() in ids else fnmatch.filter(ids, pattern.lower())
        found.update(task_id for name in names for task_id in ids[name])
        if not names:
            idle.append(pattern)
    return found, idle


def held_out_ids(tasks: Sequence[Task], count: int, seed: int) -> set[str]:
    """Each id has a rank of its own, so the order of the rows does not matter, and new rows change little."""
    ranked = sorted((task.id for task in tasks), key=lambda each: hashlib.sha256(f"{seed}:{each}".encode()).digest())
    return set(ranked[:count])


def limited(tasks: list[Task], limit: int) -> list[Task]:
    """The same sample for every seed, so that runs can be compared."""
    if not 0 < limit < len(tasks):
        return tasks
    return [tasks[index] for index in sorted(Random(0).sample(range(len(tasks)), limit))]
