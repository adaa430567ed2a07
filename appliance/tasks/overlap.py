"""Finding the evaluation tasks that are also trained on, under their own id or another."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from appliance.records import Task
from appliance.utils.text import one_line

_FIRST_CHANGE = re.compile(r"^\+\+\+ (?:b/)?(\S*).*\n(?:(?:[^+\n-].*)?\n)*([+-].*)", re.MULTILINE)
_POSITIONS = re.compile(r"^(?:diff |index |@@ |--- |\+\+\+ ).*", re.MULTILINE)
_COMMON_SHARE = 1 / 3


@dataclass(frozen=True)
class Overlap:
    """A held-out task that repeats a training task. Both are given by id."""

    task: str
    trained: str
    """The training task that it repeats."""
    same: str
    """What they share: `id`, `problem statement`, `fix` or `repository and commit`."""


def overlaps(train: Sequence[Task], held_out: Sequence[Task]) -> list[Overlap]:
    """Return an `Overlap` for each held-out task that repeats a training task, by the first thing that they share."""
    train_ids = {task.id for task in train}
    found = {task.id: Overlap(task.id, task.id, "id") for task in held_out if task.id in train_ids}
    # What a large part of all tasks share, such as one instruction for every task, tells none of them apart.
    max_sharers = max(2, _COMMON_SHARE * (len(train) + len(held_out)))
    for same, (quick_key, full_key) in _KEYS.items():
        # Full keys are slow on long texts, so only the tasks whose quick keys match get one.
        quick_keys = set(map(quick_key, held_out)) - {""}
        trained = defaultdict(list)
        for task in train:
            if quick_key(task) in quick_keys:
                trained[full_key(task)].append(task.id)
        held_out_keys = {task.id: full_key(task) for task in held_out if quick_key(task)}
        counts = Counter(held_out_keys.values())
        for task_id, key in held_out_keys.items():
            if key in trained and len(trained[key]) + counts[key] <= max_sharers:
                found.setdefault(task_id, Overlap(task_id, trained[key][0], same))
    return sorted(found.values(), key=lambda overlap: overlap.task)


def overlap_notes(found: Sequence[Overlap]) -> list[str]:
    """Return a note for the user with an example of each kind of overlap, if there is any."""
    if not found:
        return []
    kinds = defaultdict(list)
    for overlap in found:
        kinds[overlap.same].append(overlap)
    parts = []
    for same, group in kinds.items():
        example = one_line(group[0].task)
        if same != "id":
            example += f" and {one_line(group[0].trained)}"
        parts.append(f"{len(group)} with the same {same}, such as {example}")
    return [f"{len(found)} of the evaluation's tasks are also trained on: {'; '.join(parts)}."]


def _normalize(text: str) -> str:
    return " ".join(text.split()).casefold()


def _first_words(task: Task) -> str:
    return _normalize(" ".join(task.problem.split(maxsplit=8)[:8]))


def _first_change(task: Task) -> str:
    found = _FIRST_CHANGE.search(task.patch or task.setup_patch)
    return " ".join([found[1], *found[2].split()]) if found else ""


def _fix(task: Task) -> str:
    """Return the changed lines and those around them, wherever in the file they lie."""
    return " ".join([_first_change(task), *_POSITIONS.sub("", task.patch or task.setup_patch).split()])


def _commit(task: Task) -> str:
    """Return the task's repository and commit, or "" if they do not identify its bug.

    Forks share commits, so the owner does not count. A task that plants its own bug only starts from the commit.
    """
    repository = task.repo.rpartition("/")[2].lower() or task.repo_path
    return f"{repository}@{task.base_commit}" if repository and task.base_commit and not task.setup_patch else ""


_KEYS: dict[str, tuple[Callable[[Task], str], Callable[[Task], str]]] = {
    "problem statement": (_first_words, lambda task: _normalize(task.problem)),
    "fix": (_first_change, _fix),
    "repository and commit": (_commit, _commit),
}
"""For each thing that two tasks may share, a quick key and the full key to compare them by."""
