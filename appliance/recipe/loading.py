"""From recipe files and `key=value` words to one checked recipe."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeVar, get_origin

import tomli_w
from pydantic import BaseModel, ValidationError

from appliance.errors import UserError
from appliance.recipe.budget import CONTEXT, agent_budget, with_agent_budget
from appliance.recipe.keys import PathKind, key_info
from appliance.recipe.schema import Recipe, SandboxConfig, keys
from appliance.utils.files import is_hub_id, read_text
from appliance.utils.paths import shipped
from appliance.utils.text import did_you_mean, nearest, one_line

STARTER_TASKS, STARTER_TOOLS_TASKS = "starter", "starter-tools"
SHIPPED_TASKS = {STARTER_TASKS: ("train", "test"), STARTER_TOOLS_TASKS: ("train", "validation", "test")}
"""The task sources that are built from our own files, with their splits."""
AUTO = "auto"
"""As the value of `extends`, the shipped recipe that suits the machine."""
SMALL_MACHINE_RECIPE, SMALL_MACHINE_TABLE = "gym-cpu", "without_large_gpu"
"""What `AUTO` is without a large GPU, and the table of a file's settings that apply only then."""
_COMMAND_LINE = "the command line"
_TASK_FILES = (".jsonl", ".parquet")
_MAX_EXTENDS = 16
_M = TypeVar("_M", bound=BaseModel)


@dataclass(frozen=True)
class Setting:
    value: object
    origin: str


Settings = dict[str, Setting]
Auto = Callable[[], str]
"""Names the recipe that `AUTO` stands for. It is called only for a file that needs it."""


def _no_large_gpu() -> str:
    return SMALL_MACHINE_RECIPE


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in shipped("recipes").glob("*.toml"))


def find_recipe(name: str, beside: Path) -> Path:
    """A shipped name wins over a file of that name, so that `starter` means the same in every folder."""
    if name in shipped_recipes():
        return shipped("recipes") / f"{name}.toml"
    for candidate in (name, f"{name}.toml"):
        if os.path.isfile(path := beside / os.path.expanduser(candidate)):
            return path.resolve()
    raise UserError(
        f"There is no recipe {one_line(name)!r}.{did_you_mean(name, shipped_recipes())}",
        f"Give the path of a TOML file, or one of: {', '.join(shipped_recipes())}. A setting is key=value.",
    )


def load_recipe(name: str, overrides: Sequence[str] = (), auto: Auto = _no_large_gpu) -> Recipe:
    path = find_recipe(name, Path.cwd())
    return build_recipe(merge_settings(file_settings(path, auto), word_settings(overrides)), str(path))


def dump_recipe(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.model_dump())


def differences(old: Recipe, new: Recipe) -> list[str]:
    pairs = {key: [attrgetter(key)(each) for each in (old, new)] for key in keys()}
    return [f"{key}: {_shown(was)} -> {_shown(now)}" for key, (was, now) in pairs.items() if was != now]


def file_settings(path: Path, auto: Auto = _no_large_gpu, children: tuple[Path, ...] = ()) -> Settings:
    if path in children or len(children) >= _MAX_EXTENDS:
        chain = " -> ".join(each.name for each in (*children, path))
        raise UserError(f"{path}: `extends` loops, or passes {_MAX_EXTENDS} files: {chain}.", "Remove one `extends`.")
    if path.suffix in _TASK_FILES:
        beside = path.with_suffix(".toml")
        fix = f"Give {beside}." if beside.is_file() else f"Give a recipe, and then tasks.source={path}."
        raise UserError(f"{path} is a task file, and a recipe is needed here.", fix)
    try:
        document = tomllib.loads(read_text(path, "recipe", limit_mib=1))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else one_line(str(error))
        raise UserError(f"{path} is not valid TOML: {cause}.", "Correct it. Text values need quotes.") from error
    settings: Settings = {}
    if (parent := document.pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise UserError(f"{path}: extends = {_shown(parent)} is not text.", 'Write extends = "starter".')
        try:
            # A file of the user's may have had this name before it meant anything.
            is_auto = parent == AUTO and not _has_own_auto(path)
            parent_path = find_recipe(auto() if is_auto else parent, path.parent)
        except UserError as error:
            raise UserError(f"{path}: extends: {error.cause}", error.fix) from None
        settings = file_settings(parent_path, auto, (*children, path))
    conditional = document.pop(SMALL_MACHINE_TABLE, {})
    if not isinstance(conditional, dict):
        raise UserError(f"{path}: {SMALL_MACHINE_TABLE} is not a table.", f"Write [{SMALL_MACHINE_TABLE}.tasks].")
    settings = merge_settings(settings, _table_settings(document, path))
    small_machine = _table_settings(conditional, path)
    return merge_settings(settings, small_machine) if small_machine and auto() == SMALL_MACHINE_RECIPE else settings


def _has_own_auto(path: Path) -> bool:
    """Whether a recipe auto.toml lies beside `path`, and is not itself one that extends `AUTO`."""
    other = path.with_name(f"{AUTO}.toml")
    return other.is_file() and not re.search(rf"(?m)^extends *= *.{AUTO}. *$", read_text(other, "recipe", limit_mib=1))


def _table_settings(document: Mapping[str, object], path: Path) -> Settings:
    return {key: _setting(key, value, str(path), path.parent) for key, value in _flattened(document)}


def merge_settings(below: Settings, above: Settings) -> Settings:
    """`above` wins. If it changes the agent, the figures that were for the old one and are too small are dropped."""
    old, new = below.get("agent.name"), above.get("agent.name")
    if not old or not new or old.value == new.value:
        return below | above
    dropped = set()
    for key, wanted in agent_budget(str(new.value)).items():
        if key in below and isinstance(value := below[key].value, int) and value < wanted:
            dropped.add(key)
    # A shipped recipe's concurrency suits the length of its own episodes. The plan works out another.
    concurrency = below.get("train.concurrency")
    if CONTEXT in dropped and concurrency and Path(concurrency.origin).parent == shipped("recipes"):
        dropped.add("train.concurrency")
    return {key: setting for key, setting in below.items() if key not in dropped} | above


def word_settings(words: Sequence[str]) -> Settings:
    settings = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f"{one_line(word)!r} is not a setting.", "Write key=value, such as train.steps=3.")
        settings[key] = _setting(key, _parsed(key, text), _COMMAND_LINE, Path.cwd())
    return settings


def build_recipe(settings: Settings, recipe_name: str) -> Recipe:
    tables: dict[str, dict[str, object]] = {table: {} for table in Recipe.model_fields}
    for key, setting in settings.items():
        table, name = key.split(".")
        tables[table][name] = setting.value
    return with_agent_budget(_validated(Recipe, tables, "", settings, recipe_name))


def sandbox_settings(settings: Settings) -> SandboxConfig:
    """The `[sandbox]` table alone, for commands that need no model."""
    table = {key.removeprefix("sandbox."): each.value for key, each in settings.items() if key.startswith("sandbox.")}
    return _validated(SandboxConfig, table, "sandbox.", settings, _COMMAND_LINE)


def _validated(model: type[_M], values: Mapping[str, object], prefix: str, settings: Settings, name: str) -> _M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [_explained(problem, prefix, settings, name) for problem in error.errors()]
        raise UserError("\n".join(problems), "Correct it. docs/recipe-keys.md describes every key.") from None


def _explained(problem: Mapping[str, Any], prefix: str, settings: Settings, recipe_name: str) -> str:
    key = prefix + ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "missing":
        return f"{recipe_name}: {key} is required."
    if key not in settings:
        message = problem["msg"].removeprefix("Value error, ")
        origins = dict.fromkeys(
            settings[named].origin for named in re.findall(r"\w+\.\w+", message) if named in settings
        )
        return f"{' and '.join(origins) or recipe_name}: {message}."
    wanted = key_info(keys()[key]).takes
    reason = f"it takes {wanted}" if wanted else problem["msg"].replace("Input", "it", 1)
    return f"{settings[key].origin}: {key} = {_shown(settings[key].value)}: {reason}."


def _flattened(document: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for table, content in document.items():
        if isinstance(content, dict) and (content or table in Recipe.model_fields):
            yield from ((f"{table}.{name}", value) for name, value in content.items())
        else:
            yield table, content


def _setting(key: str, value: object, origin: str, folder: Path) -> Setting:
    if key not in keys():
        same_name = [known for known in keys() if known.split(".")[1] == key.rpartition(".")[2]]
        raise UserError(
            f"{origin}: {one_line(key)} = {_shown(value)}: there is no such key. "
            f"Did you mean {nearest(key, same_name or keys())}?",
            "Correct or remove it. docs/recipe-keys.md lists every key.",
        )
    return Setting(_anchored(key, value, folder) if isinstance(value, str) and value else value, origin)


def _anchored(key: str, value: str, folder: Path) -> str:
    """Make a path absolute, so that the saved recipe means the same from any folder."""
    if "\0" in value:
        return value
    path = os.path.abspath(folder / os.path.expanduser(value))
    match key_info(keys()[key]).path:
        case PathKind.ALWAYS:
            is_path = True
        case PathKind.MODEL:
            is_path = value.startswith((".", "~")) or os.path.isdir(path)
        case PathKind.TASK_SOURCE:
            is_path = value not in SHIPPED_TASKS and not is_hub_id(value, folder)
        case PathKind.PLUGIN:
            is_path = ".py:" in value
        case None:
            is_path = False
    return path if is_path else value


def _parsed(key: str, text: str) -> object:
    """The shell has eaten the quotes, so the key's own type decides whether `7` is a number."""
    kind = keys()[key].annotation if key in keys() else None
    if kind is str or get_origin(kind) in (Literal, list):
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def _shown(value: object) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return one_line(repr(value), 100)
    if isinstance(value, dict | list):
        return "{...}" if isinstance(value, dict) else "[...]"
    return str(value).lower() if isinstance(value, bool) else one_line(repr(value), 100)
