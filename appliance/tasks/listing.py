"""Reading a source's files into tasks, and listing the rows that were set aside."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.formats.columns import OtherLanguage
from appliance.tasks.formats.harbor import harbor_id, harbor_task
from appliance.tasks.formats.own_format import OWN, OwnFormat, is_own
from appliance.tasks.formats.public import READERS, WRAPPERS, PublicFormats, UnknownRow, id_of_refused_row
from appliance.tasks.rows import Row, read_rows
from appliance.utils.plugins import load_plugin
from appliance.utils.text import one_line

_HARBOR = "harbor"
_FORMATS = ("auto", OWN, *READERS, _HARBOR, *WRAPPERS)
_REASONS_SHOWN = 3


class TaskFormat(Protocol):
    """A format plug-in, which `tasks.format` names as `package.module:Class` or `file.py:Class`."""

    def task(self, row: Row, file: Path) -> Task:
        """Return the task in `row`. A `UserError` is reported with the row's line."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """A row that was set aside: where it is, and why."""

    where: str
    id: str
    reason: str
    language: str = ""
    """The row's language, if that is the reason."""

    def __str__(self) -> str:
        task_id = f" ({one_line(self.id)})" if self.id else ""
        return f"{self.where}{task_id}: {self.reason}"


def summarize_refusals(refusals: Sequence[Refusal]) -> str:
    """Return a line for all the rows of other languages, and one for each of the commonest other reasons."""
    foreign = [refusal for refusal in refusals if refusal.language]
    others = [refusal for refusal in refusals if not refusal.language]
    return "\n".join(_language_lines(foreign) + _reason_lines(others))


def _language_lines(refusals: Sequence[Refusal]) -> list[str]:
    if len(refusals) < 2:
        return [str(refusal) for refusal in refusals]
    counts = Counter(refusal.language for refusal in refusals).most_common()
    languages = one_line(", ".join(f"{language} {count:,}" for language, count in counts), 600)
    return [f"{len(refusals):,} rows are not in Python, and only Python is supported ({languages})."]


def _reason_lines(refusals: Sequence[Refusal]) -> list[str]:
    first = {refusal.reason: refusal for refusal in reversed(refusals)}
    counts = Counter(refusal.reason for refusal in refusals).most_common(_REASONS_SHOWN)
    lines = []
    for reason, count in counts:
        repeats = f" The same holds for {count - 1} more." if count > 1 else ""
        lines.append(f"{first[reason]}{repeats}")
    if others := len(refusals) - sum(count for _, count in counts):
        lines.append(f"{others} more have other reasons.")
    return lines


def named_format(name: str) -> TaskFormat | None:
    """Return the one format that every row must have, if `name` is ours or a plug-in. An unknown name raises."""
    if name in _FORMATS:
        return OwnFormat() if name == OWN else None
    # The built-in names are given only so that a mistyped one is answered with them.
    plugin: TaskFormat = load_plugin("tasks.format", name, dict.fromkeys(_FORMATS, ""))()
    return plugin


class TaskListing:
    """The tasks in some files, and the rows that were set aside.

    A public data set cannot be corrected, so its bad rows are set aside. A bad row of the user's own raises.
    """

    def __init__(self, format_name: str, files: Iterable[tuple[Path, str]]) -> None:
        """Each file comes with the split that its name gives it, if any."""
        self.tasks: list[Task] = []
        self.refusals: list[Refusal] = []
        self._format_name = format_name
        self._strict_format = named_format(format_name)
        self._public_formats = PublicFormats(format_name)
        self._places: dict[str, tuple[Path, str, str]] = {}
        for path, split in files:
            if os.path.isdir(path):
                self._add_folder(path)
            else:
                self._add_file(path, split)

    def _add_folder(self, folder: Path) -> None:
        if self._format_name not in ("auto", _HARBOR):
            raise UserError(f"{folder} is a Harbor task, but the format is {self._format_name}.", "Set it to auto.")
        try:
            task = harbor_task(folder)
        except UserError as error:
            self.refusals.append(Refusal(str(folder), harbor_id(folder), error.cause))
        else:
            self._add(task, folder, place="", split="")

    def _add_file(self, file: Path, split: str) -> None:
        if self._format_name == _HARBOR:
            raise UserError(f"{file} is a file, and Harbor's tasks are folders.", "Give the folder with task.toml.")
        auto = self._format_name == "auto"
        has_own_rows = False
        has_public_rows = False
        unknown: tuple[str, Row] | None = None
        for place, row in read_rows(file):
            if self._strict_format or (auto and is_own(row)):
                has_own_rows = True
                self._add(self._parse_strictly(row, file, place), file, place, split)
                continue
            try:
                task = self._public_formats.task(row, file)
            except UserError as error:
                if isinstance(error, UnknownRow):
                    unknown = unknown or (place, row)
                else:
                    has_public_rows = True
                language = error.language if isinstance(error, OtherLanguage) else ""
                self.refusals.append(Refusal(f"{file}, {place}", id_of_refused_row(row), error.cause, language))
            else:
                has_public_rows = True
                self._add(task, file, place, split)
        # Among our own rows, or alone, a row of no known format is one of ours that lacks its columns.
        if auto and unknown and (has_own_rows or not has_public_rows):
            place, row = unknown
            try:
                self._parse_strictly(row, file, place)
            except UserError as error:
                columns = one_line(", ".join(row), 300)
                cause = f"{error.cause} Nor are its columns those of a public format: {columns}."
                raise UserError(cause, f"{error.fix} docs/task-sources.md lists the public formats.") from None

    def _parse_strictly(self, row: Row, file: Path, place: str) -> Task:
        """Return the task in a row of our own format or of a plug-in's. An error names the row."""
        try:
            return (self._strict_format or OwnFormat()).task(row, file)
        except UserError as error:
            raise UserError(f"{file}, {place}: {error.cause}", error.fix) from None

    def _add(self, task: Task, file: Path, place: str, split: str) -> None:
        if task.id in self._places:
            other_file, other_place, other_split = self._places[task.id]
            other = f"on {other_place}" if other_file == file else f"in {_where(other_file, other_place)}"
            raise UserError(
                f"{_where(file, place)}: the id {one_line(task.id)!r} is also {other}.",
                "Give each task its own instance_id." if split == other_split else "Choose one split with --split.",
            )
        self._places[task.id] = file, place, split
        self.tasks.append(replace(task, split=split) if split and split != task.split else task)


def _where(file: Path, place: str) -> str:
    return f"{file}, {place}" if place else str(file)
