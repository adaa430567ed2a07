"""The conditions of a score, and when two scores compare. Runs, `eval` and `compare` all go by this definition."""

from collections.abc import Mapping
from pathlib import Path

from appliance.agents.registry import load_agent
from appliance.agents.skill import read_skill
from appliance.evaluation.task_digests import TaskDigests, files_under, folder_digest
from appliance.recipe.keys import Affects, PathKind, key_info
from appliance.recipe.schema import Recipe, keys, keys_affecting, settings_affecting
from appliance.store.queries import Queries
from appliance.store.writer import Writer
from appliance.utils.hashing import digest

Conditions = dict[str, object]
"""Settings by their recipe keys, and digests under the four names below."""

MODEL, TASKS, AGENT_CODE, SKILL = "the model", "the tasks", "the agent's code", "the skill"

_MAY_DIFFER = (MODEL, *keys_affecting(Affects.SAMPLES))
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
    return flattened(settings_affecting(recipe, Affects.SCORES | Affects.SAMPLES))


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
    kind = key_info(keys()[key]).path if key in keys() else None
    if kind == PathKind.ALWAYS:
        return bool(value)
    return str(value).rpartition("/")[2] if kind == PathKind.PLUGIN else value


def incomparable(first: Conditions, second: Conditions) -> list[str]:
    """The conditions that keep two scores from comparing. There are none if they do compare."""
    return [key for key in differing(first, second) if key not in _MAY_DIFFER]


def agent_sources(recipe: Recipe) -> list[bytes]:
    """The agent's Python file, and the pinned version of an agent program."""
    return [path.read_bytes() for path in load_agent(recipe).source_files() if path.is_file()]


def record_conditions(store: Writer, step: int, conditions: Conditions, tasks: TaskDigests) -> None:
    """Record the conditions of a run's evaluation."""
    store.set_task_digests(step, tasks)
    store.set_eval_conditions(step, conditions)


def recorded_conditions(store: Queries, step: int) -> Conditions:
    """The conditions of a run's evaluation. An older release recorded only some settings, in tables."""
    return flattened(store.eval_conditions(step))
