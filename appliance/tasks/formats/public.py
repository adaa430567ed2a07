"""Reading rows of the public data sets: detecting which format one has, and making its task."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.formats.columns import TestIdReader, check_commands, check_id, check_workdir, text
from appliance.tasks.formats.r2e_gym import r2e_gym_task, r2e_id
from appliance.tasks.formats.slime import slime_task
from appliance.tasks.formats.swe_bench import swe_bench_task
from appliance.tasks.formats.swe_rebench import v1_task, v2_task
from appliance.tasks.formats.swe_smith import swe_smith_task
from appliance.tasks.formats.wrappers import unwrap_row
from appliance.tasks.rows import Row
from appliance.tasks.spellings import split_name

RowReader = Callable[[Row, TestIdReader, Path], Task]

READERS: dict[str, RowReader] = {
    "swe-bench": swe_bench_task,
    "swe-gym": swe_bench_task,
    "swe-rebench": v1_task,
    "swe-rebench-v2": v2_task,
    "r2e-gym": r2e_gym_task,
    "swe-smith": swe_smith_task,
}
WRAPPERS = ("slime", "polar", "verl", "uni-agent", "skyrl", "nemo")

_FILES_FROM_COMMIT = re.compile(
    r"\bgit +(?:checkout +(?:-\w+ +)*([\w^~/.]+) +-- |restore .*?(?:--source[ =]|-s )(\S+))"
)


class UnknownRow(UserError):
    """The error for a row that has the columns of no public format."""


class PublicFormats:
    """All public formats as one `TaskFormat`, which unwraps each row and hands it to its reader."""

    def __init__(self, name: str) -> None:
        """`name` chooses one of `READERS`. With a wrapper's name, or `auto`, each row's format is detected."""
        self._reader = READERS.get(name)
        self._ids = TestIdReader()

    def task(self, row: Row, file: Path) -> Task:
        row = unwrap_row(row)
        reader = self._reader or _detect_reader(row)
        task = reader(row, self._ids, file)
        check_id(task.id)
        split = text(row, "split")
        if split or row.get("workdir") or row.get("setup_command"):
            workdir = check_workdir(text(row, "workdir") or task.workdir)
            task = replace(task, split=split_name(split), workdir=workdir, setup_command=_safe_setup_command(row, task))
        check_commands((task.test_command, task.activate, task.setup_command))
        return task


def id_of_refused_row(row: Row) -> str:
    """Return as much of a refused row's id as can be found."""
    try:
        return r2e_id(unwrap_row(row))
    except UserError:
        return ""


def _detect_reader(row: Row) -> RowReader:
    """Return the reader for a row. Values decide and not columns, since in Parquet each row has the columns of all."""
    has = row.get
    if has("eval_cmd") or has("f2p_script") or has("swepro"):
        return slime_task
    if has("expected_output_json") or has("parsed_commit_content"):
        return r2e_gym_task
    image = text(row, "image", "image_name", "docker_image")
    if has("install_config") or has("test_cmd"):
        return v2_task if has("language") or "swerebenchv2" in image else v1_task
    names_swe_smith = "swesmith" in image or text(row, "repo").startswith("swesmith/")
    if names_swe_smith or (has("image_name") and not has("test_patch")):
        return swe_smith_task
    if has("repo") and (has("base_commit") or has("test_patch")):
        return swe_bench_task
    raise UnknownRow("its columns are those of no known format.")


def _safe_setup_command(row: Row, task: Task) -> str:
    """Return a wrapper's set-up command. It also runs in the agent's sandbox, so it must not bring the answer there."""
    command = text(row, "setup_command")
    # uni-agent's set-up for R2E-Gym moves the hidden tests to /root, where the agent could read them.
    if not command or task.format == "r2e-gym":
        return ""
    secrets = (task.patch, task.test_patch, text(row, "f2p_script"))
    if any(secret.strip() and secret.strip() in command for secret in secrets):
        raise UserError("its set-up commands hold the fix or the hidden tests, which the agent would see.")
    base = text(row, "base_commit", "parent_commit")
    for commit in map("".join, _FILES_FROM_COMMIT.findall(command)):
        if commit != "HEAD" and not base.startswith(commit):
            raise UserError(
                f"its set-up commands take files from {commit[:60]!r}, which may show the fix or the tests."
            )
    return command
