"""From files to their tasks, and to the rows that were set aside."""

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
from appliance.tasks.formats.public import READERS, WRAPPERS, PublicFormats, UnknownRow, id_in
from appliance.tasks.rows import Row, read_rows
from appliance.utils.plugins import load_plugin
from appliance.utils.text import one_line

_HARBOR = "harbor"
_FORMATS = ("auto", OWN, *READERS, _HARBOR, *WRAPPERS)
_REASONS_SHOWN = 3


class TaskFormat(Protocol):
    def task(self, row: Row, file: Path) -> Task:
        """The task in `row`. A `UserError` is reported with the row's line."""


@dataclass(frozen=True, slots=True)
class Refusal:
    where: str
    id: str
    reason: str
    language: str = ""
    """The row's language, if that is the reason."""

    def __str__(self) -> str:
        return f"{self.where}{f' ({one_line(self.id)})' if self.id else ''}: {self.reason}"


def summary(refusals: Sequence[Refusal]) -> str:
    """A line for all the rows of other languages, and one for each of the commonest other reasons."""
    foreign = [each for each in refusals if each.language]
    return "\n".join([*_language_lines(foreign), *_reason_lines([each for each in refusals if not each.language])])


def _language_lines(refusals: Sequence[Refusal]) -> list[str]:
    if len(refusals) < 2:
        return [str(each) for each in refusals]
    counts = Counter(each.language for each in refusals).most_common()
    languages = one_line(", ".join(f"{language} {count:,}" for language, count in counts), 600)
    return [f"{len(refusals):,} rows are not in Python, and only Python is supported ({languages})."]


def _reason_lines(refusals: Sequence[Refusal]) -> list[str]:
    first = {each.reason: each for each in reversed(refusals)}
    counts = Counter(each.reason for each in refusals).most_common(_REASONS_SHOWN)
    lines = [
        f"{first[reason]}{f' The same holds for {count - 1} more.' if count > 1 else ''}" for reason, count in counts
    ]
    if others := len(refusals) - sum(count for _, count in counts):
        lines.append(f"{others} more have other reasons.")
    return lines


def named_format(name: str) -> TaskFormat | None:
    """The one format that every row must have, if it is ours or a plug-in."""
    if name in _FORMATS:
        return OwnFormat() if name == OWN else None
    # The built-in names are given only so that a mistyped one is answered with them.
    plugin: TaskFormat = load_plugin("tasks.format", name, dict.fromkeys(_FORMATS, ""))()
    return plugin


class Listing:
    """A public data set cannot be corrected, so its bad rows are set aside. The user's own rows stop the reading."""

    def __init__(self, format_name: str, files: Iterable[tuple[Path, str]]) -> None:
        """Each file comes with the split that its name gives it, if any."""
        self.tasks: list[Task] = []
        self.refusals: list[Refusal] = []
        self._format_name = format_name
        self._strict, self._public = named_format(format_name), PublicFormats(format_name)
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
            self._add(task, folder, "", "")

    def _add_file(self, file: Path, split: str) -> None:
        if self._format_name == _HARBOR:
            raise UserError(f"{file} is a file, and Harbor's tasks are folders.", "Give the folder with task.toml.")
        auto, own, public = self._format_name == "auto", False, False
        unknown: tuple[str, Row] | None = None
        for place, row in read_rows(file):
            if self._strict or (auto and is_own(row)):
                own = True
                self._add(self._strictly(row, file, place), file, place, split)
                continue
            try:
                task = self._public.task(row, file)
            except UserError as error:
                if isinstance(error, UnknownRow):
                    unknown = unknown or (place, row)
                else:
                    public = True
                language = error.language if isinstance(error, OtherLanguage) else ""
                self.refusals.append(Refusal(f"{file}, {place}", id_in(row), error.cause, language))
            else:
                public = True
                self._add(task, file, place, split)
        # Among our own rows, or alone, a row of no known format is one of ours that lacks its columns.
        if auto and unknown and (own or not public):
            place, row = unknown
            try:
                self._strictly(row, file, place)
            except UserError as error:
                columns = one_line(", ".join(row), 300)
                cause = f"{error.cause} Nor are its columns those of a public format: {columns}."
                raise UserError(cause, f"{error.fix} docs/task-sources.md lists the public formats.") from None

    def _strictly(self, row: Row, file: Path, place: str) -> Task:
        try:
            return (self._strict or OwnFormat()).task(row, file)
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
