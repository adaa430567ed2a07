"""The appliance's own task file: SWE-bench's columns, a test command, and a place to run it."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.formats.columns import checked_workdir, listed, text
from appliance.tasks.spellings import number, split_name, whole_number_as_text
from appliance.utils.text import one_line

OWN = "appliance"
_MARKS = ("testcommand", "repopath", "formatversion")


def _as_list(value: object) -> object:
    try:
        return listed(value, "the text")
    except UserError as error:
        raise ValueError(error.cause.rstrip(".")) from None


Line = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=100_000)]
TestIds = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]
Id = Annotated[
    str, Field(min_length=1, max_length=300, pattern=r"^[^\x00-\x1f]*$"), BeforeValidator(whole_number_as_text)
]
Split = Annotated[str, BeforeValidator(whole_number_as_text), AfterValidator(split_name)]
Seconds = Annotated[float, Field(ge=0, le=7 * 86400), BeforeValidator(number)]
Switch = Annotated[bool, Field(strict=False), BeforeValidator(number)]


class _Row(BaseModel):
    # Rows exported from public data sets carry many other columns.
    model_config = ConfigDict(extra="ignore", frozen=True, strict=True)

    format_version: Annotated[Literal[1], BeforeValidator(number)] = 1
    instance_id: Id
    problem_statement: str
    setup_patch: str = ""
    patch: str = ""
    test_patch: str = ""
    FAIL_TO_PASS: TestIds = Field(min_length=1)
    PASS_TO_PASS: TestIds = []
    test_command: Line = Field(min_length=1)
    image: Line = ""
    repo_path: Line = ""
    base_commit: Line = ""
    install_command: Line = ""
    keep_install: Switch = False
    test_timeout: Seconds = 0
    function: Line = ""
    visible_test_command: Line = ""
    split: Split = "train"


def is_own(row: Mapping[str, object]) -> bool:
    """Whether it has a column that no public format has, however that is spelt."""
    return any(row[column] not in (None, "") for column in _marks(tuple(row)))


@lru_cache(64)
def _marks(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if _plain(column) in _MARKS]


class OwnFormat:
    def task(self, row: Mapping[str, object], file: Path) -> Task:
        _refuse_misspelt_columns(row)
        try:
            found = _Row.model_validate(_given(row))
        except ValidationError as error:
            causes = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors()[:5])
            raise UserError(f"{one_line(causes, 600)}.", "Correct the row. docs/tasks.md lists the columns.") from None
        if bool(found.image) == bool(found.repo_path):
            raise UserError("a task needs exactly one of `image` and `repo_path`.", "Give one of them.")
        repo = Path(os.path.abspath(file.parent / os.path.expanduser(found.repo_path))) if found.repo_path else None
        if repo and not os.path.isdir(repo):
            raise UserError(f"repo_path {one_line(str(repo))} is not a folder.", "Give it relative to the task file.")
        return Task(
            id=found.instance_id,
            problem=found.problem_statement,
            patch=found.patch,
            test_patch=found.test_patch,
            fail_to_pass=tuple(found.FAIL_TO_PASS),
            pass_to_pass=tuple(found.PASS_TO_PASS),
            test_command=found.test_command,
            image=found.image or None,
            repo_path=repo,
            base_commit=found.base_commit,
            install_command=found.install_command,
            keep_install=found.keep_install,
            setup_patch=found.setup_patch,
            test_timeout=found.test_timeout,
            function=found.function,
            visible_test_command=found.visible_test_command,
            split=found.split,
            file=file,
            format=OWN,
            # These two came later, so files that use the names for something else still load.
            repo=name if isinstance(name := row.get("repo"), str) else "",
            workdir=checked_workdir(text(row, "workdir")) if found.image else "",
        )


def _given(row: Mapping[str, object]) -> dict[str, object]:
    """The columns that hold something. In CSV, a value that is absent is an empty string."""
    return {
        column: value
        for column, value in row.items()
        if value is not None and (value != "" or column == "problem_statement")
    }


def _refuse_misspelt_columns(row: Mapping[str, object]) -> None:
    """A `pass_to_pass` that was silently ignored would reward patches that break those tests."""
    absent = {name.lower().replace("_", ""): name for name in _Row.model_fields if name not in row}
    for column in row:
        if (plain := _plain(column)) in absent:
            raise UserError(f"the column {one_line(column)!r} is unknown.", f"Spell it {absent[plain]}.")


def _plain(column: str) -> str:
    return column.lower().replace("_", "").replace("-", "").strip()
