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
    task: str
    trained: str
    """The training task that it repeats."""
    same: str


def overlaps(train: Sequence[Task], held_out: Sequence[Task]) -> list[Overlap]:
    """One for each held-out task that repeats a training task, by the first sign that shows it."""
    ids = {task.id for task in train}
    found = {task.id: Overlap(task.id, task.id, "id") for task in held_out if task.id in ids}
    for same, (glance, mark) in _SIGNS.items():
        # Marks are slow on long texts, so only the tasks that are alike at a glance get one.
        glances = set(map(glance, held_out)) - {""}
        trained = defaultdict(list)
        for task in train:
            if glance(task) in glances:
                trained[mark(task)].append(task.id)
        marks = {task.id: mark(task) for task in held_out if glance(task)}
        counts = Counter(marks.values())
        # What a large part of all tasks share, such as one instruction for every task, tells none of them apart.
        most = max(2, _COMMON_SHARE * (len(train) + len(held_out)))
        for name, each in marks.items():
            if each in trained and len(trained[each]) + counts[each] <= most:
                found.setdefault(name, Overlap(name, trained[each][0], same))
    return sorted(found.values(), key=lambda each: each.task)


def overlap_notes(found: Sequence[Overlap]) -> list[str]:
    kinds = defaultdict(list)
    for each in found:
        kinds[each.same].append(each)
    parts = [
        f"{len(group)} with the same {same}, such as {one_line(group[0].task)}"
        + ("" if same == "id" else f" and {one_line(group[0].trained)}")
        for same, group in kinds.items()
    ]
    return [f"{len(found)} of the evaluation's tasks are also trained on: {'; '.join(parts)}."] if found else []


def _words(text: str) -> str:
    return " ".join(text.split()).casefold()


def _opening(task: Task) -> str:
    return _words(" ".join(task.problem.split(maxsplit=8)[:8]))


def _first_change(task: Task) -> str:
    found = _FIRST_CHANGE.search(task.patch or task.setup_patch)
    return " ".join([found[1], *found[2].split()]) if found else ""


def _fix(task: Task) -> str:
    """The changed lines and those around them, wherever in the file they lie."""
    return " ".join([_first_change(task), *_POSITIONS.sub("", task.patch or task.setup_patch).split()])


def _commit(task: Task) -> str:
    """Forks share commits, so the owner does not count. A task that plants its own bug only starts from the commit."""
    repository = task.repo.rpartition("/")[2].lower() or task.repo_path
    return f"{repository}@{task.base_commit}" if repository and task.base_commit and not task.setup_patch else ""


_SIGNS: dict[str, tuple[Callable[[Task], str], Callable[[Task], str]]] = {
    "problem statement": (_opening, lambda task: _words(task.problem)),
    "fix": (_first_change, _fix),
    "repository and commit": (_commit, _commit),
}
