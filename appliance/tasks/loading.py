"""Loading tasks from a file, a folder or a data set on the hub."""

import logging
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.folders import LocalFiles
from appliance.tasks.hub import HubFiles
from appliance.tasks.layout import UNNAMED
from appliance.tasks.listing import Refusal, TaskFormat, TaskListing, named_format, summarize_refusals
from appliance.tasks.spellings import split_name
from appliance.utils.text import closest_match, one_line

__all__ = ["TaskFormat", "TaskSource", "load_tasks", "task_named"]

_log = logging.getLogger(__name__)


class TaskSource:
    """A source of tasks: a `Path`, or the name of a hub data set as text.

    A split's files are fetched and read when it is asked for.
    """

    def __init__(self, source: Path | str, format_name: str = "auto", revision: str = "") -> None:
        named_format(format_name)
        if revision and isinstance(source, Path):
            raise UserError(f"{source} is on disk, so it has no revision {revision!r}.", "Remove the revision.")
        self.name = str(source)
        self.refusals: list[Refusal] = []
        """The rows that were set aside in the files that have been read."""
        self._format_name = format_name
        self._on_hub = not isinstance(source, Path)
        self._files = LocalFiles(source) if isinstance(source, Path) else HubFiles(source, revision)
        self._tasks_by_splits: dict[tuple[str, ...], list[Task]] = {}
        if not self._files.splits:
            cause = f"{source} holds no .jsonl, .json, .csv or .parquet file, and no Harbor task."
            raise UserError(cause, "Check the source. docs/task-sources.md lists what can be read.")

    @property
    def split_by_file(self) -> bool:
        """Whether the files' names decide the splits, and not the rows."""
        return UNNAMED not in self._files.splits

    def splits(self) -> list[str]:
        return sorted(self._files.splits if self.split_by_file else {task.split for task in self.tasks()})

    def tasks(self, split: str = "") -> list[Task]:
        """Return the tasks of one split, or of all. Case and padding do not count, and an unknown split has none."""
        split = split and split_name(split)
        if split and self.split_by_file:
            return self._tasks_in((split,)) if split in self._files.splits else []
        return [task for task in self._tasks_in(tuple(self._files.splits)) if split in ("", task.split)]

    def require_split(self, split: str, key: str) -> list[Task]:
        """Return the tasks of a split. One that does not exist is an error in the setting `key`."""
        if not (tasks := self.tasks(split)):
            cause = f"{key} = {one_line(split)!r} matches no task in {self.name}."
            raise UserError(cause, f"Set it to one of: {one_line(', '.join(self.splits()), 600)}.")
        return tasks

    def _tasks_in(self, splits: tuple[str, ...]) -> list[Task]:
        if splits not in self._tasks_by_splits:
            if empty := next((split for split in splits if not self._files.splits[split]), None):
                cause = f"The split {one_line(empty)!r} of {self.name} has no .jsonl, .json, .csv or .parquet file."
                raise UserError(cause, "Check `data_files` in its README.md, or choose another split.")
            files = ((self._files.path(name), split) for split in splits for name in self._files.splits[split])
            listing = TaskListing(self._format_name, files)
            self.refusals += listing.refusals
            self._check(listing)
            self._tasks_by_splits[splits] = listing.tasks
        return self._tasks_by_splits[splits]

    def _check(self, listing: TaskListing) -> None:
        if listing.refusals and not listing.tasks:
            cause = f"No task in {self.name} can be used.\n{summarize_refusals(listing.refusals)}"
            raise UserError(
                cause, "Correct the rows, or choose another source. docs/task-sources.md lists the formats."
            )
        if not listing.tasks:
            raise UserError(f"The task source {self.name} holds no task.", "Write one JSON object on each line.")
        if self._on_hub and (local := next((task for task in listing.tasks if task.repo_path), None)):
            # It would copy any folder of this machine into a sandbox whose install command has the network.
            cause = f"The task {one_line(local.id)!r} of the data set {self.name} has a repo_path on this machine."
            raise UserError(cause, "If you trust the data set, download it and give its path.")


def load_tasks(file: Path, format_name: str = "auto") -> list[Task]:
    """Return all tasks in a file or folder, and log a warning for each row that is set aside."""
    source = TaskSource(file, format_name)
    tasks = source.tasks()
    for refusal in source.refusals:
        _log.warning("Set aside %s", refusal)
    return tasks


def task_named(tasks: Sequence[Task], task_id: str, refusals: Sequence[Refusal] = ()) -> Task:
    """Return the task with this id. If there is none, the error gives the refusal or the nearest id."""
    by_id = {task.id: task for task in tasks}
    if task_id in by_id:
        return by_id[task_id]
    if refusal := next((refused for refused in refusals if refused.id == task_id), None):
        raise UserError(f"That task was set aside. {refusal}", "Correct its row, or choose another task.")
    suggestion = closest_match(task_id, _neighbours(task_id, list(by_id)))
    raise UserError(
        f"There is no task {one_line(task_id)!r}. Did you mean {suggestion!r}?",
        "`appliance tasks show` lists the ids.",
    )


def _neighbours(task_id: str, ids: list[str]) -> list[str]:
    """Return the ids that sort near `task_id`. Comparing it with every id of a large data set would take a minute."""
    ordered = sorted([*ids, task_id])
    at = ordered.index(task_id)
    return ordered[max(0, at - 1000) : at] + ordered[at + 1 : at + 1001]
