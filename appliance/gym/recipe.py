"""The recipe for a new gym. It says nothing of a machine, and is fitted to the one that loads it."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w

from appliance.gym.easy import code_length, is_easy
from appliance.gym.source import Source, parsed
from appliance.gym.splitting import UNSEEN
from appliance.recipe.loading import AUTO, SMALL_MACHINE_TABLE, word_settings

_ENOUGH_TASKS = {"train": 16, "test": 4, UNSEEN: 4}

_HEADER = f'# Written by `appliance gym build`. "{AUTO}" is the shipped recipe that suits the machine that trains.\n'
_ON_EASY_TASKS = (
    "\n# Without a large GPU the model is very small, and gets only the easiest tasks. `--easy` makes more.\n"
)


def recipe_text(out: Path, rows: Sequence[dict[str, Any]], sandbox: Sequence[str]) -> str:
    tables: dict[str, object] = {"extends": AUTO, "tasks": {"source": f"./{out.name}"}, "eval": {"split": "test"}}
    if sandbox:
        tables["sandbox"] = {key.partition(".")[2]: each.value for key, each in word_settings(sandbox).items()}
    text = _HEADER + tomli_w.dumps(tables)
    easiest = _easiest_tasks(out.parent, rows)
    if len(easiest) < len(rows):
        text += _ON_EASY_TASKS + tomli_w.dumps({SMALL_MACHINE_TABLE: {"tasks": {"include": easiest}}})
    return text


def _easiest_tasks(folder: Path, rows: Sequence[dict[str, Any]]) -> list[str]:
    """The ids of the easy tasks. Where a split has few, the shortest of the others are added."""

    @cache
    def source(path: Path) -> Source | None:
        return parsed(path.read_bytes()) if path.is_file() else None

    def difficulty(row: dict[str, Any]) -> tuple[bool, float]:
        """Whether it is hard, and its length."""
        path, _, name = row["function"].partition("::")
        file = source(folder / row["repo_path"] / path)
        if not file or name not in file.functions:
            return True, math.inf
        function = file.functions[name]
        example = row.get("example", row["problem_statement"])
        return not is_easy(row["bug"], example, file, function), len(example) + code_length(file, function)

    chosen = []
    for split, enough in _ENOUGH_TASKS.items():
        ranked = sorted((difficulty(row), row["instance_id"]) for row in rows if row["split"] == split)
        easy = sum(not hard for (hard, _), _ in ranked)
        chosen += [task for _, task in ranked[: max(enough, easy)]]
    return sorted(chosen)
