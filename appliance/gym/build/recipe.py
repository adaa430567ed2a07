"""The recipe for a new gym. It says nothing of a machine, and is fitted to the one that loads it."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tomli_w

from appliance.gym.build.easy import code_length, is_called_in, is_easy
from appliance.gym.build.splits import UNSEEN
from appliance.gym.build.validator import Row
from appliance.recipe.loading import AUTO, SMALL_MACHINE_TABLE, word_settings
from appliance.tasks.starter.source import Source, parse_source

_ENOUGH_TASKS = {"train": 16, "test": 4, UNSEEN: 4}

_HEADER = f'# Written by `appliance gym build`. "{AUTO}" is the shipped recipe that suits the machine that trains.\n'
_ON_EASY_TASKS = (
    "\n# Without a large GPU the model is very small, and gets only the easiest tasks. `--easy` makes more.\n"
)


class _Difficulty(NamedTuple):
    """Easier tasks sort first."""

    is_hard: bool
    is_indirect: bool
    """The example does not call the faulty function, so an agent needs further turns to find it."""
    length: float


def recipe_text(out: Path, rows: Sequence[Row], sandbox: Sequence[str]) -> str:
    tables: dict[str, object] = {"extends": AUTO, "tasks": {"source": f"./{out.name}"}, "eval": {"split": "test"}}
    if sandbox:
        tables["sandbox"] = {key.partition(".")[2]: each.value for key, each in word_settings(sandbox).items()}
    text = _HEADER + tomli_w.dumps(tables)
    easiest = _easiest_tasks(out.parent, rows)
    if len(easiest) < len(rows):
        text += _ON_EASY_TASKS + tomli_w.dumps({SMALL_MACHINE_TABLE: {"tasks": {"include": easiest}}})
    return text


def few_easy_tasks(out: Path, rows: Sequence[Row]) -> str:
    """A note for a gym whose recipe has to give a small model hard training tasks, or else nothing."""
    ranked = _ranked(out.parent, rows, "train")
    easy = sum(not difficulty.is_hard for difficulty, _ in ranked)
    if easy >= min(len(ranked), _ENOUGH_TASKS["train"]):
        return ""
    return (
        f"Easy training tasks: {easy} of {len(ranked)}. Without a large GPU the recipe adds harder ones, from which "
        "its small model learns little. For such a machine, build with --easy and another --out."
    )


def _easiest_tasks(folder: Path, rows: Sequence[Row]) -> list[str]:
    """The ids of the easy tasks. Where a split has few, the easiest of the others are added."""
    chosen = []
    for split, enough in _ENOUGH_TASKS.items():
        ranked = _ranked(folder, rows, split)
        easy = sum(not difficulty.is_hard for difficulty, _ in ranked)
        chosen += [task for _, task in ranked[: max(enough, easy)]]
    return sorted(chosen)


def _ranked(folder: Path, rows: Sequence[Row], split: str) -> list[tuple[_Difficulty, str]]:
    """The ids of a split's tasks, with the easiest first."""

    @cache
    def source(path: Path) -> Source | None:
        return parse_source(path.read_bytes()) if path.is_file() else None

    def difficulty(row: Row) -> _Difficulty:
        path, _, name = row["function"].partition("::")
        file = source(folder / row["repo_path"] / path)
        if not file or name not in file.functions:
            return _Difficulty(is_hard=True, is_indirect=True, length=math.inf)
        function = file.functions[name]
        example: str = row.get("example") or row["problem_statement"]
        return _Difficulty(
            is_hard=not is_easy(row["bug"], example, file, function),
            is_indirect=not is_called_in(example, function.name),
            length=len(example) + code_length(file, function),
        )

    return sorted((difficulty(row), row["instance_id"]) for row in rows if row["split"] == split)
