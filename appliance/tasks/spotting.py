"""Spotting task files among the files of a repository. They hold fixes and hidden tests."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from appliance.errors import UserError
from appliance.files import is_data_file
from appliance.tasks.rows import read_rows

_GLANCE_BYTES, _START_BYTES = 4096, 1 << 20
_COLUMNS = ("instance_id", "FAIL_TO_PASS", "test_command")
_ENCODED = (b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", BOM_UTF16_LE, BOM_UTF16_BE)
"""How Parquet, gzip, zstd and UTF-16 begin."""


def task_files_among(folder: Path, names: Sequence[Path]) -> list[Path]:
    """Those of `names` that are our task files, or that lie in the folder which a gym keeps beside one."""
    found = [name for name in names if _is_task_file(folder / name)]
    gyms = {name.with_suffix(".files") for name in found}
    return [*found, *(name for name in names if gyms and not gyms.isdisjoint(name.parents))]


def _is_task_file(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(_GLANCE_BYTES)
        if start.startswith(_ENCODED):
            return _first_row_is_a_task(file)
        # A backup, an editor's swap file or a file with a faulty row holds the fixes too, so nothing is parsed.
        is_json = start.removeprefix(BOM_UTF8).lstrip().startswith((b"{", b"["))
        if is_json or any(is_data_file(f"x{suffix.rstrip('~#')}") for suffix in file.suffixes):
            start += stream.read(_START_BYTES)
        else:
            # It may still be the header of a table.
            start = start.partition(b"\n")[0]
    return all(column.encode() in start for column in _COLUMNS)


def _first_row_is_a_task(file: Path) -> bool:
    with suppress(UserError):
        for _, row in read_rows(file):
            return all(column in row for column in _COLUMNS)
    return False
