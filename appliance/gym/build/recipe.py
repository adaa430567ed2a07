"""Writes the recipe for a new gym. It says nothing of a machine, and is fitted to the one that loads it."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tomli_w

from appliance.gym.build.candidates import body_length, has_call, is_easy_task
from appliance.gym.build.splits import UNSEEN
from appliance.gym.build.validator import Row
from appliance.recipe.loading import AUTO, SMALL_MACHINE_TABLE, word_settings
from appliance.tasks.starter.source import PythonSource, parse_source

_ENOUGH_TASKS = {"train": 16, "test": 4, UNSEEN: 4}
"""How many tasks of each split a small machine gets, even if fewer are easy."""

_HEADER = f'# Written by `appliance gym build`. "{AUTO}" is the shipped recipe that suits the machine that trains.\n'
_SMALL_MACHINE_COMMENT = (
    "\n# Without a large GPU the model is very small, and gets only the easiest tasks. `--easy` makes more.\n"
)


class _Difficulty(NamedTuple):
    """A task's sort key, by which easier tasks come first."""

    is_hard: bool
    is_indirect: bool
    """The example does not call the faulty function, so an agent needs further turns to find it."""
    length: float


def recipe_text(task_file: Path, rows: Sequence[Row], sandbox_settings: Sequence[str]) -> str:
    """Return the recipe as TOML. It has a table that limits a small machine to the easiest tasks."""
    tables: dict[str, object] = {
        "extends": AUTO,
        "tasks": {"source": f"./{task_file.name}"},
        "eval": {"split": "test"},
    }
    if sandbox_settings:
        settings = word_settings(sandbox_settings)
        tables["sandbox"] = {key.partition(".")[2]: setting.value for key, setting in settings.items()}
    text = _HEADER + tomli_w.dumps(tables)
    easiest = _easiest_tasks(task_file.parent, rows)
    if len(easiest) < len(rows):
        text += _SMALL_MACHINE_COMMENT + tomli_w.dumps({SMALL_MACHINE_TABLE: {"tasks": {"include": easiest}}})
    return text


def few_easy_tasks_note(task_file: Path, rows: Sequence[Row]) -> str:
    """Return a note if the recipe has to give a small model hard training tasks, and otherwise nothing."""
    ranked = _rank_tasks(task_file.parent, rows, "train")
    easy_count = sum(not difficulty.is_hard for difficulty, _ in ranked)
    if easy_count >= min(len(ranked), _ENOUGH_TASKS["train"]):
        return ""
    return (
        f"Easy training tasks: {easy_count} of {len(ranked)}. Without a large GPU the recipe adds harder ones, from "
        "which its small model learns little. For such a machine, build with --easy and another --out."
    )


def _easiest_tasks(folder: Path, rows: Sequence[Row]) -> list[str]:
    """Return the ids of the easy tasks. Where a split has few, the easiest of the others are added."""
    chosen = []
    for split, enough in _ENOUGH_TASKS.items():
        ranked = _rank_tasks(folder, rows, split)
        easy_count = sum(not difficulty.is_hard for difficulty, _ in ranked)
        chosen += [task_id for _, task_id in ranked[: max(enough, easy_count)]]
    return sorted(chosen)


def _rank_tasks(folder: Path, rows: Sequence[Row], split: str) -> list[tuple[_Difficulty, str]]:
    """Return the difficulty and the id of each task of a split, with the easiest first."""

    @cache
    def read_source(path: Path) -> PythonSource | None:
        return parse_source(path.read_bytes()) if path.is_file() else None

    def difficulty(row: Row) -> _Difficulty:
        path, _, name = row["function"].partition("::")
        source = read_source(folder / row["repo_path"] / path)
        if not source or name not in source.functions:
            return _Difficulty(is_hard=True, is_indirect=True, length=math.inf)
        function = source.functions[name]
        example: str = row.get("example") or row["problem_statement"]
        return _Difficulty(
            is_hard=not is_easy_task(row["bug"], example, source, function),
            is_indirect=not has_call(example, function.name),
            length=len(example) + body_length(source, function),
        )

    return sorted((difficulty(row), row["instance_id"]) for row in rows if row["split"] == split)
