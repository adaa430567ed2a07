"""Builds the starter tasks: an ordinary task file, with one small repository for each bug."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import orjson

from appliance.recipe.loading import SHIPPED_TASKS, STARTER_TASKS
from appliance.tasks.starter import tools_build
from appliance.tasks.starter.puzzles import LONGEST_SHOWN, RUN, Function, functions_in, listed, puzzles
from appliance.utils.files import new_folder
from appliance.utils.locks import locked
from appliance.utils.paths import home, shipped

_VISIBLE = """from solution import {name}

for call, expected in {cases!r}:
    try:
        result = eval(call)
    except Exception as error:
        raise SystemExit(f"{{call}} raises {{type(error).__name__}}, but should return {{expected!r}}.")
    if result != expected:
        raise SystemExit(f"{{call}} returns {{repr(result)[:{longest}]}}, but should return {{expected!r}}.")
"""


def task_file(source: str) -> Path:
    """The file behind a task source, which for a shipped one is built on first use."""
    if source not in SHIPPED_TASKS:
        return Path(source)
    inputs = [*sorted(shipped("recipes").glob("starter*/*/*.py")), *sorted(Path(__file__).parent.glob("*.py"))]
    final = home() / "cache" / f"{source}-{hashlib.sha256(b''.join(map(Path.read_bytes, inputs))).hexdigest()[:16]}"
    with locked(final.with_suffix(".lock"), "another process to build the starter tasks"):
        if not final.is_dir():
            with new_folder(final) as folder:
                rows = _rows(folder) if source == STARTER_TASKS else tools_build.rows(folder)
                (folder / "tasks.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    return final / "tasks.jsonl"


def functions() -> Iterator[Function]:
    return functions_in(shipped("recipes") / STARTER_TASKS)


def _rows(folder: Path) -> Iterator[dict[str, object]]:
    for function in functions():
        for puzzle in puzzles(function):
            (repo := folder / "repos" / puzzle.id).mkdir(parents=True)
            (repo / "solution.py").write_text(puzzle.bug.source, encoding="utf-8")
            script = _VISIBLE.format(name=function.name, longest=LONGEST_SHOWN, cases=listed(puzzle.visible))
            (repo / "test_visible.py").write_text(script, encoding="utf-8")
            row = puzzle.row("solution.py", puzzle.bug.source, function.source)
            yield row | {"visible_test_command": f"{RUN} test_visible.py"}
