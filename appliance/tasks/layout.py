"""Finding which files of a data set hold which split, by the hub's conventions."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from appliance.errors import UserError
from appliance.tasks.spellings import split_name
from appliance.utils.files import is_data_file, is_table, read_text, unpacked_name
from appliance.utils.text import one_line

UNNAMED = ""
"""The split of files whose rows name their own."""

_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?![a-z])")
_GLOB_PARTS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class _DataFiles(BaseModel):
    split: str = "train"
    path: str | list[str]


class _CardConfig(BaseModel):
    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str | _DataFiles] | dict[str, str | list[str]] = []


class _DatasetCard(BaseModel):
    """The YAML header of a data set's README."""

    configs: list[_CardConfig] = []


def split_files(names: Sequence[str], readme: Path) -> dict[str, list[str]]:
    """Return the data files of each split. `names` are all of the data set's files, and `readme` need not exist."""
    config = _default_config(readme) if readme.is_file() else _CardConfig()
    folder = PurePosixPath(config.data_dir)
    data_files = sorted(name for name in names if _is_data(name) and PurePosixPath(name).is_relative_to(folder))
    if not config.data_files:
        return _splits_without_card(data_files, folder)
    splits = {}
    for split, patterns in _patterns_by_split(config).items():
        globs = [str(folder / pattern) for pattern in patterns]
        matching = [name for name in data_files if any(_matches_glob(name, glob) for glob in globs)]
        splits[split] = _without_copies(matching)
    return splits


def _without_copies(names: list[str]) -> list[str]:
    """Return the files without their compressed copies, and without CSV if there is any other form.

    A CSV file beside JSON or Parquet is more likely a copy or a table of results than more tasks.
    """
    present = set(names)
    originals = [name for name in names if unpacked_name(name) == name or unpacked_name(name) not in present]
    return [name for name in originals if not is_table(name)] or originals


def _splits_without_card(names: list[str], folder: PurePosixPath) -> dict[str, list[str]]:
    splits = _splits_by_name(_without_copies(names), folder)
    if UNNAMED in splits:
        return splits
    # A table that bears just the name of a split is that split, unless other files hold it.
    tables = [name for name in names if is_table(name) and _SPLIT_WORD.fullmatch(_stem(name))]
    folders = {PurePosixPath(name).parent for files in splits.values() for name in files}
    tables = [name for name in tables if PurePosixPath(name).parent in folders]
    return _splits_by_name(_without_copies(tables), folder) | splits


def _stem(name: str) -> str:
    return split_name(PurePosixPath(unpacked_name(name)).stem)


def _is_data(name: str) -> bool:
    hidden = name.startswith(".") or "/." in name
    return is_data_file(name) and not hidden and name.rpartition("/")[2] not in _NOT_DATA


def _default_config(readme: Path) -> _CardConfig:
    """Return the default one of the `configs` in the front matter of a data set's card."""
    import yaml

    front = _FRONT_MATTER.match(read_text(readme, "data set card", limit_mib=4))
    if not front or not re.search(r"^configs\s*:", front[1], re.MULTILINE):
        return _CardConfig()
    try:
        # This loader leaves every value text, and a split may be called 2025_01.
        configs = _DatasetCard.model_validate(yaml.load(front[1], yaml.BaseLoader)).configs or [_CardConfig()]
    except (yaml.YAMLError, ValidationError, RecursionError) as error:
        cause = f"{readme}: its `configs` cannot be read: {one_line(str(error))}"
        raise UserError(cause, "Correct them, or give one of the data files as the source.") from None
    chosen = [config for config in configs if config.default]
    if not chosen:
        chosen = [config for config in configs if config.config_name == "default"]
    if not chosen and len(configs) > 1:
        names = one_line(", ".join(config.config_name for config in configs))
        cause = f"{readme} has several configs ({names}) and no default."
        raise UserError(cause, "Put the files of one config into a folder, and give that as the source.")
    return (chosen or configs)[0]


def _patterns_by_split(config: _CardConfig) -> dict[str, list[str]]:
    given = config.data_files
    if isinstance(given, dict):
        entries = [_DataFiles(split=split, path=path) for split, path in given.items()]
    else:
        listed = [given] if isinstance(given, str) else given
        entries = [_DataFiles(path=item) if isinstance(item, str) else item for item in listed]
    patterns: dict[str, list[str]] = {}
    for entry in entries:
        paths = [entry.path] if isinstance(entry.path, str) else entry.path
        patterns.setdefault(split_name(entry.split), []).extend(paths)
    return patterns


def _matches_glob(name: str, pattern: str) -> bool:
    parts = re.split(r"(\*\*/?|\*|\?|\[[\w-]+\])", pattern)
    pieces = (part if re.fullmatch(r"\[[\w-]+\]", part) else _GLOB_PARTS.get(part, re.escape(part)) for part in parts)
    try:
        return bool(re.fullmatch("".join(pieces), name))
    except re.error:
        return False


def _splits_by_name(names: list[str], folder: PurePosixPath) -> dict[str, list[str]]:
    """Group files by the split that their paths name."""
    # Deeper files are more likely a task's repository than tasks.
    depth = min((name.count("/") for name in names), default=0)
    shallowest = [name for name in names if name.count("/") == depth]
    names = [name for name in names if name.startswith("data/")] or shallowest
    named = {name: _split_in(PurePosixPath(name).relative_to(folder)) for name in names}
    if not any(named.values()):
        return {UNNAMED: names} if names else {}
    splits: dict[str, list[str]] = {}
    for name, split in named.items():
        splits.setdefault(split or _stem(name), []).append(name)
    return splits


def _split_in(path: PurePosixPath) -> str:
    found = _SHARD.match(path.name) or _SPLIT_WORD.search(path.name.lower()) or _SPLIT_WORD.search(str(path).lower())
    return split_name(found[1]) if found else UNNAMED
