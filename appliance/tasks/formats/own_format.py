"""Reading the appliance's own task files: SWE-bench's columns, a test command, and a place to run it."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from appliance.errors import UserError
from appliance.records import Task
from appliance.tasks.formats.columns import check_workdir, parse_list, text
from appliance.tasks.spellings import parse_number, split_name, whole_number_as_text
from appliance.utils.text import one_line

OWN = "appliance"
_OWN_COLUMNS = ("testcommand", "repopath", "formatversion")


def _as_list(value: object) -> object:
    try:
        return parse_list(value, "the text")
    except UserError as error:
        raise ValueError(error.cause.rstrip(".")) from None


Line = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=100_000)]
TestIds = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]
Id = Annotated[
    str, Field(min_length=1, max_length=300, pattern=r"^[^\x00-\x1f]*$"), BeforeValidator(whole_number_as_text)
]
Split = Annotated[str, BeforeValidator(whole_number_as_text), AfterValidator(split_name)]
Seconds = Annotated[float, Field(ge=0, le=7 * 86400), BeforeValidator(parse_number)]
Switch = Annotated[bool, Field(strict=False), BeforeValidator(parse_number)]


class _OwnRow(BaseModel):
    # Rows exported from public data sets carry many other columns.
    model_config = ConfigDict(extra="ignore", frozen=True, strict=True)

    format_version: Annotated[Literal[1], BeforeValidator(parse_number)] = 1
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
    """Return whether a row has a column that no public format has, however that is spelt."""
    return any(row[column] not in (None, "") for column in _own_columns(tuple(row)))


@lru_cache(64)
def _own_columns(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if _normalize(column) in _OWN_COLUMNS]


class OwnFormat:
    """The appliance's own task format, which docs/tasks.md describes."""

    def task(self, row: Mapping[str, object], file: Path) -> Task:
        _refuse_misspelt_columns(row)
        try:
            parsed = _OwnRow.model_validate(_filled_columns(row))
        except ValidationError as error:
            causes = "; ".join(f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors()[:5])
            raise UserError(f"{one_line(causes, 600)}.", "Correct the row. docs/tasks.md lists the columns.") from None
        if bool(parsed.image) == bool(parsed.repo_path):
            raise UserError("a task needs exactly one of `image` and `repo_path`.", "Give one of them.")
        repo_path = None
        if parsed.repo_path:
            repo_path = Path(os.path.abspath(file.parent / os.path.expanduser(parsed.repo_path)))
            if not os.path.isdir(repo_path):
                cause = f"repo_path {one_line(str(repo_path))} is not a folder."
                raise UserError(cause, "Give it relative to the task file.")
        # `repo` and `workdir` came later, so files that use those names for something else still load.
        repo = row.get("repo")
        return Task(
            id=parsed.instance_id,
            problem=parsed.problem_statement,
            patch=parsed.patch,
            test_patch=parsed.test_patch,
            fail_to_pass=tuple(parsed.FAIL_TO_PASS),
            pass_to_pass=tuple(parsed.PASS_TO_PASS),
            test_command=parsed.test_command,
            image=parsed.image or None,
            repo_path=repo_path,
            base_commit=parsed.base_commit,
            install_command=parsed.install_command,
            keep_install=parsed.keep_install,
            setup_patch=parsed.setup_patch,
            test_timeout=parsed.test_timeout,
            function=parsed.function,
            visible_test_command=parsed.visible_test_command,
            split=parsed.split,
            file=file,
            format=OWN,
            repo=repo if isinstance(repo, str) else "",
            workdir=check_workdir(text(row, "workdir")) if parsed.image else "",
        )


def _filled_columns(row: Mapping[str, object]) -> dict[str, object]:
    """Return the columns that hold something. In CSV, a value that is absent is an empty string."""
    return {
        column: value
        for column, value in row.items()
        if value is not None and (value != "" or column == "problem_statement")
    }


def _refuse_misspelt_columns(row: Mapping[str, object]) -> None:
    """Refuse a misspelt column. A `pass_to_pass` that was ignored would reward patches that break those tests."""
    absent = {name.lower().replace("_", ""): name for name in _OwnRow.model_fields if name not in row}
    for column in row:
        if correct := absent.get(_normalize(column)):
            raise UserError(f"the column {one_line(column)!r} is unknown.", f"Spell it {correct}.")


def _normalize(column: str) -> str:
    return column.lower().replace("_", "").replace("-", "").strip()
