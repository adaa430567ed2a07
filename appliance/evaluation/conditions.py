"""The conditions of a score, and when two scores compare. Runs, `eval` and `compare` all go by this definition."""

import inspect
import json
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from appliance.agents.attempt import chosen_agent
from appliance.agents.programs.program import Program
from appliance.agents.skill import read_skill
from appliance.evaluation.task_digests import TaskDigests, files_under, folder_digest
from appliance.recipe.schema import Recipe, SandboxConfig
from appliance.store.damage import stored_json
from appliance.store.writer import Writer
from appliance.utils.hashing import digest
from appliance.utils.paths import shipped

Conditions = dict[str, object]
"""Settings by their recipe keys, and digests under the four names below."""

MODEL, TASKS, AGENT_CODE, SKILL = "the model", "the tasks", "the agent's code", "the skill"

_KEYS: dict[str, Any] = {
    "agent": True,
    "model": {"context", "tool_format", "thinking"},
    "eval": {"samples", "temperature"},
    # A new limit counts without being listed. These three only say where images and machines come from.
    "sandbox": SandboxConfig.model_fields.keys() - {"parallel_pulls", "hub_mirror", "swerex"},
    "tasks": {"admission_runs"},
}
_MAY_DIFFER = (MODEL, "eval.samples", "tasks.admission_runs")
"""The model is what is compared. The others decide which episodes there are, and not how one turns out."""


def score_conditions(recipe: Recipe, tasks: TaskDigests) -> Conditions:
    """All that a score depends on, but the model."""
    folder = Path(recipe.agent.folder)
    own_files = folder_digest(folder, files_under(folder) if recipe.agent.folder else ())
    digests = {AGENT_CODE: digest((agent_sources(recipe), own_files)), TASKS: digest(sorted(tasks.items()))}
    skill = {SKILL: digest(read_skill(recipe.agent.skill))} if recipe.agent.skill else {}
    return recipe_conditions(recipe) | digests | skill


def recipe_conditions(recipe: Recipe) -> Conditions:
    """The conditions that are recipe keys."""
    return flattened(recipe.model_dump(include=_KEYS))


def flattened(values: Mapping[str, object]) -> Conditions:
    """`values`, with each table among them replaced by its dotted keys."""
    flat: Conditions = {}
    for name, value in values.items():
        flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def differing(first: Conditions, second: Conditions) -> list[str]:
    """The conditions that differ. One that a side did not record is not known to."""
    return [key for key in first if key in second and _placeless(key, first[key]) != _placeless(key, second[key])]


def _placeless(key: str, value: object) -> object:
    """A setting without the folder of the file that it names, since a project may move."""
    if key in ("agent.folder", "agent.skill"):
        return bool(value)
    return str(value).rpartition("/")[2] if key in ("agent.name", "sandbox.runtime") else value


def incomparable(first: Conditions, second: Conditions) -> list[str]:
    """The conditions that keep two scores from comparing. There are none if they do compare."""
    return [key for key in differing(first, second) if key not in _MAY_DIFFER]


def agent_sources(recipe: Recipe) -> list[bytes]:
    """The agent's Python file, and the pinned version of an agent program."""
    agent = chosen_agent(recipe)
    files = [shipped("setup") / "agents" / f"{recipe.agent.name}.txt"] if isinstance(agent, Program) else []
    with suppress(TypeError, OSError):
        files.append(Path(inspect.getfile(agent.invocation if isinstance(agent, Program) else agent)))
    return [path.read_bytes() for path in files if path.is_file()]


def record_conditions(store: Writer, step: int, conditions: Conditions, tasks: TaskDigests) -> None:
    """Record the conditions of a run's evaluation."""
    store.set_task_digests(step, tasks)
    store.set(**{f"eval_conditions/{step}": json.dumps(conditions)})


def recorded_conditions(db: sqlite3.Connection, step: int) -> Conditions:
    """The conditions of a run's evaluation. An older release recorded only some settings, in tables."""
    row = db.execute("SELECT value FROM run WHERE key = ?", (f"eval_conditions/{step}",)).fetchone()
    return flattened(stored_json(row[0])) if row else {}
