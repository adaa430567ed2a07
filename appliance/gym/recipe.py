"""The recipe for a new gym. It says nothing of a machine, and is fitted to the one that loads it."""

import ast
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w

from appliance.gym.source import Source, parsed
from appliance.gym.splitting import UNSEEN
from appliance.recipe.loading import AUTO, SMALL_MACHINE_TABLE, word_settings

_SHORT_TASK = 900
"""Characters of a task's example and of its function's code together, that a very small model gets."""
_ENOUGH_TASKS = {"train": 16, "test": 4, UNSEEN: 4}

_HEADER = f'# Written by `appliance gym build`. "{AUTO}" is the shipped recipe that suits the machine that trains.\n'
_ON_SHORT_TASKS = "\n# Without a large GPU the model is very small, and gets only the short tasks.\n"


def recipe_text(out: Path, rows: Sequence[dict[str, Any]], sandbox: Sequence[str]) -> str:
    tables: dict[str, object] = {"extends": AUTO, "tasks": {"source": f"./{out.name}"}, "eval": {"split": "test"}}
    if sandbox:
        tables["sandbox"] = {key.partition(".")[2]: each.value for key, each in word_settings(sandbox).items()}
    text = _HEADER + tomli_w.dumps(tables)
    short = _short_tasks(out.parent, rows)
    if len(short) < len(rows):
        text += _ON_SHORT_TASKS + tomli_w.dumps({SMALL_MACHINE_TABLE: {"tasks": {"include": short}}})
    return text


def _short_tasks(folder: Path, rows: Sequence[dict[str, Any]]) -> list[str]:
    """The ids of the short tasks in one function. Where a split has few, the next shortest are added."""

    @cache
    def source(path: Path) -> Source | None:
        return parsed(path.read_bytes()) if path.is_file() else None

    def size(row: dict[str, Any]) -> float:
        path, _, name = row["function"].partition("::")
        file = source(folder / row["repo_path"] / path)
        if not file or name not in file.functions:
            return math.inf
        function = file.functions[name]
        body = function.body[ast.get_docstring(function) is not None :]
        example = row.get("example", row["problem_statement"])
        return len(example) + file.end(body[-1]) - file.start(body[0]) if body else math.inf

    chosen = []
    for split, enough in _ENOUGH_TASKS.items():
        ranked = sorted((row for row in rows if row["split"] == split), key=size)
        chosen += ranked[: max(enough, sum(size(row) <= _SHORT_TASK for row in ranked))]
    return sorted(row["instance_id"] for row in chosen)
