"""Reading rows of SWE-rebench, which carry their own test command."""

import re
from dataclasses import replace
from pathlib import Path

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.formats.columns import (
    OtherLanguage,
    TestIdReader,
    check_image,
    command_list,
    nested_object,
    required_text,
    text,
)
from appliance.tasks.formats.repos import dialect_of
from appliance.tasks.formats.shell import CONDA, FROM_SOURCE, TESTBED, exports, files_to_test, script, with_arguments
from appliance.tasks.formats.swe_bench import common_task, image_of
from appliance.tasks.rows import Row

_INSTALLS_A_COPY = re.compile(r"""setup\.py install|pip3? install (?:[^;&|\n]* )?['"]?\.(?![\w/])""")
_EDITABLE = re.compile(r"\s(?:-[a-z]*e|--editable)[\s.=]|setup\.py develop")
_FROM_SRC = "if [ -d /testbed/src ]; then export PYTHONPATH=/testbed/src:$PYTHONPATH; fi"
_ONLY_AN_EXPORT = re.compile(r"\s*export \w+=[^;&|`(\n]*\s*")


def v1_task(row: Row, ids: TestIdReader, file: Path) -> Task:
    task = common_task(row, ids, file)
    config = _install_config(row)
    command = _test_command(config)
    install = script(*command_list(config, "install"))
    installs_copy = _INSTALLS_A_COPY.search(install) and not _EDITABLE.search(install)
    named = set(command.split())
    tests = with_arguments(command, (path for path in files_to_test(task.test_patch) if path not in named))
    source_first = script(FROM_SOURCE, _FROM_SRC) if installs_copy else ""
    variables, preparation = _eval_commands(config)
    return replace(
        task,
        format="swe-rebench",
        image=image_of(row, "swerebench", "_1776_"),
        activate=script(CONDA, exports(nested_object(config, "env_vars")), variables, source_first),
        test_command=script(preparation, tests),
        dialect=dialect_of(text(config, "log_parser") or "parse_log_pytest"),
    )


def v2_task(row: Row, ids: TestIdReader, file: Path) -> Task:
    language = text(row, "language").strip()
    if language.lower() not in ("", "python"):
        raise OtherLanguage(language)
    task = common_task(row, ids, file)
    config = _install_config(row)
    return replace(
        task,
        format="swe-rebench-v2",
        image=check_image(text(row, "image", "image_name")),
        workdir=f"/{task.repo.rpartition('/')[2]}",
        test_command=_test_command(config),
        dialect=dialect_of(required_text(config, "log_parser")),
    )


def _eval_commands(config: Row) -> tuple[str, str]:
    """Return the makers' commands between activation and the tests: those that only export, and the others.

    The exports join the activation, so that the agent has them too.
    The others run in the tests' own shell, as the makers run them, and may fail.
    """
    commands = command_list(config, "eval_commands")
    variables = [command for command in commands if _ONLY_AN_EXPORT.fullmatch(command)]
    others = [command for command in commands if command not in variables]
    preparation = script(*others, f"cd {TESTBED}") if others else ""
    return script(*variables), preparation


def _install_config(row: Row) -> Row:
    """Return the row's `install_config`, or the row itself, into which uni-agent lifts those columns."""
    return nested_object(row, "install_config") or row


def _test_command(config: Row) -> str:
    if not (command := script(*command_list(config, "test_cmd")).strip()):
        raise UserError("test_cmd is missing or empty.")
    return command
