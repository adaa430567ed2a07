"""Choosing among tasks: filters, a held-out part and a limit."""

import fnmatch
import hashlib
from collections.abc import Sequence
from random import Random

from appliance.records import Task


def match_globs(tasks: Sequence[Task], patterns: Sequence[str]) -> tuple[set[str], list[str]]:
    """Return the ids of the tasks whose id or repository matches a glob, and the globs that match nothing.

    Case does not count.
    """
    if not patterns:
        return set(), []
    ids: dict[str, list[str]] = {}
    for task in tasks:
        for name in (task.id, task.repo):
            ids.setdefault(name.lower(), []).append(task.id)
    matched: set[str] = set()
    unmatched = []
    for pattern in patterns:
        names = [pattern.lower()] if pattern.lower() in ids else fnmatch.filter(ids, pattern.lower())
        matched.update(task_id for name in names for task_id in ids[name])
        if not names:
            unmatched.append(pattern)
    return matched, unmatched


def held_out_ids(tasks: Sequence[Task], count: int, seed: int) -> set[str]:
    """Choose `count` tasks to hold out.

    Each id has a rank of its own, so the order of the rows does not matter, and new rows change little.
    """

    def rank(task_id: str) -> bytes:
        return hashlib.sha256(f"{seed}:{task_id}".encode()).digest()

    ranked = sorted((task.id for task in tasks), key=rank)
    return set(ranked[:count])


def sample_tasks(tasks: list[Task], limit: int) -> list[Task]:
    """Return a sample of `limit` tasks, or all with 0. It is the same for every seed, so that runs can be compared."""
    if not 0 < limit < len(tasks):
        return tasks
    return [tasks[index] for index in sorted(Random(0).sample(range(len(tasks)), limit))]
