"""Spotting task files among the files of a repository. They hold fixes and hidden tests."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from appliance.errors import UserError
from appliance.files import is_data_file
from appliance.tasks.rows import read_rows

_START_BYTES = 1 << 20


def task_files_among(folder: Path, names: Sequence[Path]) -> list[Path]:
    """Those of `names` that are our task files, or that lie in the folder which a gym keeps beside one."""
    found = [name for name in names if is_data_file(name.name) and _is_task_file(folder / name)]
    gyms = {name.with_suffix(".files") for name in found}
    return [*found, *(name for name in names if gyms and not gyms.isdisjoint(name.parents))]


def _is_task_file(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(_START_BYTES)
    # Parsing every JSON file of a repository would be slow. UTF-16, Parquet and compressed files hold NUL bytes.
    if b"instance_id" in start or b"\0" in start:
        with suppress(UserError):
            for _, row in read_rows(file):
                return "FAIL_TO_PASS" in row and "test_command" in row
    return False
