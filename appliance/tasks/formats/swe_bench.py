"""Reading rows of SWE-bench, with or without the columns of swebench 5, and of SWE-Gym."""

import re
from dataclasses import replace
from pathlib import Path

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.formats.columns import TestIdReader, check_image, required_text, text
from appliance.tasks.formats.repos import SWE_BENCH, SWE_GYM, RepoSpec, dialect_of
from appliance.tasks.formats.shell import CONDA, TESTBED, script
from appliance.tasks.rows import Row
from appliance.utils.text import one_line

# The script holds the test patch, but no line of a diff begins as these do.
_MARKER = r"""(?m)^(?::|echo) +['"]>>>>> {} Test Output['"] *$"""
_START = re.compile(_MARKER.format("Start"))
_END = re.compile(_MARKER.format("End"))
_EXPORT = re.compile(r"^export \w+=[^;&|\n]*$", re.MULTILINE)


def common_task(row: Row, ids: TestIdReader, file: Path) -> Task:
    """Return a task with the columns that SWE-bench's descendants share."""
    fail_to_pass, pass_to_pass = ids.read_lists(row)
    return Task(
        id=required_text(row, "instance_id"),
        problem=required_text(row, "problem_statement"),
        patch=text(row, "patch"),
        test_patch=required_text(row, "test_patch"),
        fail_to_pass=fail_to_pass,
        pass_to_pass=pass_to_pass,
        base_commit=text(row, "base_commit"),
        repo=required_text(row, "repo"),
        file=file,
        workdir=TESTBED,
    )


def image_of(row: Row, namespace: str, separator: str) -> str:
    """Return the row's own image, or else the one that its makers published."""
    name = required_text(row, "instance_id").lower().replace("__", separator)
    published = f"{namespace}/sweb.eval.x86_64.{name}:latest"
    return check_image(text(row, "image", "docker_image", "image_name") or published)


def swe_bench_task(row: Row, ids: TestIdReader, file: Path) -> Task:
    task = common_task(row, ids, file)
    # By repository and not by data set, because SkyRL's mixes the two.
    is_gym = task.repo.lower() in SWE_GYM
    repo = (SWE_GYM if is_gym else SWE_BENCH).get(task.repo.lower())
    version = row.get("version")
    if not isinstance(version, str):
        # A number is no use: 1.10 has become 1.1.
        version = ""
    task = replace(
        task,
        format="swe-gym" if is_gym else "swe-bench",
        image=image_of(row, "xingyaoww", "_s_") if is_gym else image_of(row, "swebench", "_1776_"),
        rebuild_command=repo.rebuild if repo else "",
    )
    if row.get("log_parser") and row.get("eval_script"):
        return _with_eval_script(task, row, (repo or RepoSpec()).activation(version))
    if not repo:
        raise UserError(
            f"the repository {one_line(task.repo)} is not in SWE-bench or SWE-Gym, so its tests are unknown."
        )
    return replace(
        task,
        activate=script(CONDA, repo.activation(version)),
        test_command=repo.test_command(version, task.test_patch),
        dialect=repo.dialect,
    )


def _with_eval_script(task: Task, row: Row, activation: str) -> Task:
    """Return the task with the test command and the variables of the row's `eval_script`.

    The rest of that script installs, and applies the test patch. The grader does neither in that way.
    """
    dialect = dialect_of(text(row, "log_parser"))
    if (kind := text(row, "eval_type")) not in ("", "pass_and_fail"):
        raise UserError(f"eval_type {one_line(kind)!r} is not supported, since it counts a missing test as passed.")
    source = text(row, "eval_script").replace("\r\n", "\n")
    start = _START.search(source)
    end = _END.search(source, start.end()) if start else None
    command = source[start.end() : end.start()].strip() if start and end else ""
    if not (start and command):
        raise UserError("eval_script has no test command between its Start and End Test Output markers.")
    before = source[: start.start()]
    activate = script(CONDA if "conda activate" in before else "", *_EXPORT.findall(before), activation)
    return replace(task, activate=activate, test_command=command, dialect=dialect)
