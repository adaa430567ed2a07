"""Rows of SWE-rebench, which carry their own test command."""

import re
from dataclasses import replace
from pathlib import Path

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.columns import TestIds, checked_image, lines, required, table, text
from appliance.tasks.repos import dialect_of
from appliance.tasks.rows import Row
from appliance.tasks.shell import CONDA, FROM_SOURCE, exports, files_to_test, script, with_arguments
from appliance.tasks.swe_bench import common_task, image_of
from appliance.text import one_line

_INSTALLS_A_COPY = re.compile(r"""setup\.py install|pip3? install (?:[^;&|\n]* )?['"]?\.(?![\w/])""")
_EDITABLE = re.compile(r"\s(?:-[a-z]*e|--editable)[\s.=]|setup\.py develop")
_FROM_SRC = "if [ -d /testbed/src ]; then export PYTHONPATH=/testbed/src:$PYTHONPATH; fi"


def v1_task(row: Row, ids: TestIds, file: Path) -> Task:
    task, config = common_task(row, ids, file), _config(row)
    command, install = _command(config), script(*lines(config, "install"))
    copied = _INSTALLS_A_COPY.search(install) and not _EDITABLE.search(install)
    named = set(command.split())
    return replace(
        task,
        format="swe-rebench",
        image=image_of(row, "swerebench", "_1776_"),
        activate=script(CONDA, exports(table(config, "env_vars")), *((FROM_SOURCE, _FROM_SRC) if copied else ())),
        test_command=with_arguments(command, (each for each in files_to_test(task.test_patch) if each not in named)),
        dialect=dialect_of(text(config, "log_parser") or "parse_log_pytest"),
    )


def v2_task(row: Row, ids: TestIds, file: Path) -> Task:
    if (language := text(row, "language")).lower() not in ("", "python"):
        raise UserError(f"its language is {one_line(language)}, and only Python is supported.")
    task, config = common_task(row, ids, file), _config(row)
    return replace(
        task,
        format="swe-rebench-v2",
        image=checked_image(text(row, "image", "image_name")),
        workdir=f"/{task.repo.rpartition('/')[2]}",
        test_command=_command(config),
        dialect=dialect_of(required(config, "log_parser")),
    )


def _config(row: Row) -> Row:
    """uni-agent lifts these columns into the row."""
    return table(row, "install_config") or row


def _command(config: Row) -> str:
    if not (command := script(*lines(config, "test_cmd")).strip()):
        raise UserError("test_cmd is missing or empty.")
    return command
