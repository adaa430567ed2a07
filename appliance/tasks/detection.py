"""Finding task files among the files of a repository. They hold fixes and hidden tests, so no agent may see them."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from appliance.errors import UserError
from appliance.tasks.rows import read_rows
from appliance.utils.files import is_data_file

_HEADER_BYTES = 4096
_SEARCHED_BYTES = 1 << 20
_COLUMNS = ("instance_id", "FAIL_TO_PASS", "test_command")
_BINARY_SIGNATURES = (b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", BOM_UTF16_LE, BOM_UTF16_BE)
"""How Parquet, gzip, zstd and UTF-16 begin."""
_ARCHIVES = (".zip", ".bz2", ".xz", ".7z", ".tar", ".tgz", ".xlsx")
_BEGINS_AS_ROWS = re.compile(r"\s*(\[\s*)?\{")
# A column with a value, in a row or in pandas' table by column. A schema names the columns too, but gives no value.
_JSON_COLUMNS = [re.compile(rf'"{column}"\s*:\s*(\{{\s*"\d+"\s*:\s*)?["\[\d]') for column in _COLUMNS]
_DELIMITER = re.compile(r"[,;|\t]")


def task_files_among(folder: Path, names: Sequence[Path]) -> list[Path]:
    """Return those of `names` that are our task files, archives named as one, or in a gym's folder beside one."""
    task_files = [name for name in names if _is_task_file(folder / name)]
    gym_folders = {name.with_suffix(".files") for name in task_files}
    stems = set(map(_stem, task_files))
    archives = [name for name in names if _stem(name) in stems and set(name.suffixes).intersection(_ARCHIVES)]
    gym_files = [name for name in names if gym_folders and not gym_folders.isdisjoint(name.parents)]
    return task_files + archives + gym_files


def _stem(name: Path) -> Path:
    return name.parent / name.name.lstrip(".").partition(".")[0]


def _is_task_file(file: Path) -> bool:
    """Return whether a file has the columns of our task files.

    Text is not parsed, since a backup, an editor's swap file or a file with a faulty row holds the fixes too.
    """
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(_HEADER_BYTES)
        if start.startswith(_BINARY_SIGNATURES):
            return _first_row_is_a_task(file)
        text = start.decode("utf-8-sig", errors="replace")
        if any(map(_is_header, text.splitlines()[:2])):
            return True
        named_as_data = any(is_data_file(f"x{suffix.rstrip('~#')}") for suffix in file.suffixes)
        if not (named_as_data or _BEGINS_AS_ROWS.match(text)):
            return False
        text += stream.read(_SEARCHED_BYTES).decode(errors="replace")
    return all(column.search(text) for column in _JSON_COLUMNS)


def _is_header(line: str) -> bool:
    return {name.strip(' "') for name in _DELIMITER.split(line)}.issuperset(_COLUMNS)


def _first_row_is_a_task(file: Path) -> bool:
    with suppress(UserError):
        for _, row in read_rows(file):
            return all(column in row for column in _COLUMNS)
    return False
