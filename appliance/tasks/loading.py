"""From a task file to tasks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import orjson

from appliance.errors import UserError
from appliance.files import read_text
from appliance.plugins import load_plugin
from appliance.records import Task
from appliance.text import nearest, one_line

_FORMATS = {"auto": "appliance.tasks.own_format:OwnFormat"}
_LIMIT_MIB = 1024


class TaskFormat(Protocol):
    def task(self, row: Mapping[str, object], file: Path) -> Task:
        """The task in `row`. A `UserError` is reported with the row's line."""


def load_tasks(file: Path, format_name: str = "auto") -> list[Task]:
    task_format: TaskFormat = load_plugin("tasks.format", format_name, _FORMATS)()
    tasks: list[Task] = []
    lines: dict[str, int] = {}
    for number, row in _rows(file):
        try:
            task = task_format.task(row, file)
        except UserError as error:
            raise UserError(f"{file}, line {number}: {error.cause}", error.fix) from None
        if lines.setdefault(task.id, number) != number:
            raise UserError(
                f"{file}, line {number}: the id {one_line(task.id)!r} is also on line {lines[task.id]}.",
                "Give each task its own instance_id.",
            )
        tasks.append(task)
    if not tasks:
        raise UserError(f"The task file {file} holds no task.", "Write one JSON object on each line.")
    return tasks


def task_named(tasks: Sequence[Task], task_id: str) -> Task:
    by_id = {task.id: task for task in tasks}
    if task_id not in by_id:
        raise UserError(
            f"There is no task {one_line(task_id)!r}. Did you mean {nearest(task_id, by_id)!r}?",
            "`appliance tasks show` lists the ids.",
        )
    return by_id[task_id]


def _rows(file: Path) -> Iterator[tuple[int, Mapping[str, object]]]:
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(file, "task file", _LIMIT_MIB).split("\n"), 1):
        # Files joined with `cat` keep their byte order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {number}: not valid JSON ({error.msg}, column {error.colno}).",
                "Write one whole JSON object on each line.",
            ) from None
        if not isinstance(row, dict):
            raise UserError(f"{file}, line {number}: not a JSON object.", "Write one JSON object on each line.")
        yield number, row
