"""Reading rows of R2E-Gym. The tests lie in the image, and the fix has to be rebuilt from a parsed commit."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from appliance.errors import UserError
from appliance.records import Dialect, Task
from appliance.tasks.formats.columns import TestIdReader, check_image, nested_object, required_text, text
from appliance.tasks.formats.shell import TESTBED, written_files
from appliance.tasks.rows import Row

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ISSUE = re.compile(r"\[ISSUE\](.*)\[/ISSUE\]", re.DOTALL)
_TEST_FILE = re.compile(r"(?:^|/)(?:[Tt]ests?/|test_[^/]*$)|_test\.py$")
_SIGNS = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}


class _Path(BaseModel):
    path: str


class _Range(BaseModel):
    start: int
    length: int | None = None

    @property
    def count(self) -> int:
        return 1 if self.length is None else self.length


class _Ranges(BaseModel):
    old_range: _Range
    new_range: _Range


class _Line(BaseModel):
    content: str
    type: Literal["context", "added", "deleted", "note"]


class _Lines(BaseModel):
    all_lines: list[_Line]


class _Hunk(BaseModel):
    descriptor: _Ranges
    line_group: _Lines

    def is_complete(self) -> bool:
        """Return whether the hunk has as many lines as its header says."""
        kinds = [line.type for line in self.line_group.all_lines]
        counted = [kinds.count("context") + kinds.count(side) for side in ("deleted", "added")]
        return counted == [self.descriptor.old_range.count, self.descriptor.new_range.count]

    def text(self) -> str:
        old = self.descriptor.old_range
        new = self.descriptor.new_range
        body = "".join(f"{_SIGNS[line.type]}{line.content}\n" for line in self.line_group.all_lines)
        return f"@@ -{old.start},{old.count} +{new.start},{new.count} @@\n{body}"


class _Header(BaseModel):
    file: _Path
    misc_line: str | None = None


class _FileDiff(BaseModel):
    header: _Header
    is_binary_file: bool = False
    minus_file: _Path | None = None
    plus_file: _Path | None = None
    hunks: list[_Hunk] = []

    def text(self) -> str:
        path = self.header.file.path
        lines = [f"diff --git a/{path} b/{path}", self.header.misc_line]
        if self.minus_file and self.plus_file:
            lines += [f"--- {self.minus_file.path}", f"+++ {self.plus_file.path}"]
        return "".join(f"{line}\n" for line in lines if line) + "".join(hunk.text() for hunk in self.hunks)


class _Commit(BaseModel):
    file_diffs: list[_FileDiff]


def r2e_id(row: Row) -> str:
    return text(row, "instance_id") or f"{required_text(row, 'repo_name')}__{required_text(row, 'commit_hash')}"


def r2e_gym_task(row: Row, _: TestIdReader, file: Path) -> Task:
    expected = {
        _COLOUR.sub("", name).partition(" - ")[0]: status
        for name, status in nested_object(row, "expected_output_json").items()
    }
    passing = tuple(name for name, status in expected.items() if name and status == "PASSED")
    if not passing:
        raise UserError("expected_output_json expects no test to pass, so doing nothing could be rewarded.")
    statement = text(row, "problem_statement")
    issue = _ISSUE.search(statement)
    problem = (issue[1] if issue else statement).strip()
    if not problem:
        raise UserError("problem_statement is missing or empty.")
    task_id = r2e_id(row)
    # `base_commit` stays empty: the commit that these rows name is the fix.
    return Task(
        id=task_id,
        problem=problem,
        patch=_gold_patch(row),
        fail_to_pass=passing,
        must_fail=tuple(name for name, status in expected.items() if name and status != "PASSED"),
        test_command="rm -rf r2e_tests && ln -s /r2e_tests r2e_tests && bash run_tests.sh",
        # SkyRL keeps the image in `instance_id`.
        image=check_image(text(row, "image", "docker_image") or (task_id if "/" in task_id else "")),
        file=file,
        format="r2e-gym",
        repo=text(row, "repo_name", "repo"),
        workdir=TESTBED,
        activate="export VIRTUAL_ENV=/testbed/.venv PATH=/testbed/.venv/bin:/root/.local/bin:$PATH",
        hidden_paths=("/r2e_tests", "run_tests.sh", "r2e_tests"),
        dialect=Dialect.R2E,
    )


def _gold_patch(row: Row) -> str:
    """Return the commit's diff without its tests and binary files."""
    if not row.get("parsed_commit_content"):
        # uni-agent has rebuilt the diff already, with its tests.
        sections = re.split(r"(?m)^(?=diff --git )", text(row, "patch"))
        return "".join(section for section in sections if not any(map(_TEST_FILE.search, written_files(section))))
    try:
        commit = _Commit.model_validate(nested_object(row, "parsed_commit_content"))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"parsed_commit_content is not a parsed commit ({where}).") from None
    kept = []
    for diff in commit.file_diffs:
        path = diff.header.file.path
        if diff.is_binary_file or _TEST_FILE.search(path):
            continue
        # The makers' parser loses a removed line that begins with "-- ", which documents often have.
        if all(hunk.is_complete() for hunk in diff.hunks):
            kept.append(diff.text())
        elif path.endswith(".py"):
            raise UserError(f"parsed_commit_content lacks lines of the fix to {path[:200]!r}.")
    return "".join(kept)
