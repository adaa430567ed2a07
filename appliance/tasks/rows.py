"""The rows of one JSON Lines, JSON or Parquet file, told apart by content."""

import codecs
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TextIO

import orjson

from appliance.errors import UserError
from appliance.files import MIB

Row = Mapping[str, object]

FILE_LIMIT_GIB = 16
ROW_LIMIT = 1_000_000
_TEXT_LIMIT_MIB = 1024
_UNDECODED = re.compile("[\udc80-\udcff]")
_ONE_ON_EACH_LINE = "Write one whole JSON object on each line."


def read_rows(file: Path) -> Iterator[tuple[str, Row]]:
    """Each row with its place, such as `line 3` or `row 3`."""
    try:
        with file.open("rb", buffering=MIB) as stream:
            check_size(file, os.fstat(stream.fileno()).st_size)
            assert isinstance(stream, io.BufferedReader)
            for count, found in enumerate(_rows(file, stream), 1):
                check_count(file, count)
                yield found
    except OSError as error:
        raise UserError(f"Cannot read the task file {file}: {error.strerror}.", "Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"The task file {file} is not whole UTF-16 text.", "Save it as UTF-8.") from error


def check_size(file: Path | str, size: int) -> None:
    if size > FILE_LIMIT_GIB << 30:
        raise UserError(f"The task file {file} is over the limit of {FILE_LIMIT_GIB} GiB.", "Split it into several.")


def check_count(file: Path, rows: int) -> None:
    if rows > ROW_LIMIT:
        raise UserError(f"The task file {file} is over the limit of {ROW_LIMIT:,} rows.", "Keep a part of it.")


def _rows(file: Path, stream: io.BufferedReader) -> Iterator[tuple[str, Row]]:
    start = stream.peek()[:64]
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer, not the data.", "Run `git lfs pull` in its repository.")
    if start.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")):
        raise UserError(f"The task file {file} is compressed.", "Unpack it.")
    if start.startswith(b"PAR1"):
        from appliance.tasks.parquet import parquet_rows

        return parquet_rows(file)
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    # A bad byte is kept until the line that holds it is parsed, so that the line can be named.
    return _json_rows(file, io.TextIOWrapper(stream, encoding, "surrogateescape"))


def _json_rows(file: Path, text: TextIO) -> Iterator[tuple[str, Row]]:
    number, first = 0, True
    while whole := text.readline(_TEXT_LIMIT_MIB * MIB + 1):
        number += 1
        # Files joined with `cat` keep their byte order marks.
        if not (line := whole.lstrip("\ufeff").strip()) and len(whole) <= _TEXT_LIMIT_MIB * MIB:
            continue
        _check_length(file, number, len(whole))
        if first and _opens_a_document(file, line):
            yield from _document_rows(file, number, f"{line}\n{text.read(_TEXT_LIMIT_MIB * MIB + 1 - len(line))}")
            return
        first = False
        yield _checked(file, f"line {number}", _parsed(file, number, line, _ONE_ON_EACH_LINE))


def _opens_a_document(file: Path, line: str) -> bool:
    if line.startswith("[") or line == "{":
        return True
    try:
        orjson.loads(line)
    except orjson.JSONDecodeError:
        return line.startswith("{") and file.suffix.lower() == ".json"
    return False


def _document_rows(file: Path, first_line: int, text: str) -> Iterator[tuple[str, Row]]:
    _check_length(file, first_line, len(text))
    document = _parsed(file, first_line, text, "Write one array of objects, or one whole object on each line.")
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield _checked(file, f"row {number}", row)


def _check_length(file: Path, line: int, length: int) -> None:
    if length > _TEXT_LIMIT_MIB * MIB:
        cause = f"{file}, line {line}: one JSON value is over the limit of {_TEXT_LIMIT_MIB} MiB."
        raise UserError(cause, _ONE_ON_EACH_LINE)


def _parsed(file: Path, first_line: int, text: str, fix: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if undecoded := _UNDECODED.search(text):
            line = first_line + text.count("\n", 0, undecoded.start())
            raise UserError(f"{file}, line {line}: the task file is not UTF-8 text.", "Save it as UTF-8.") from None
        line = first_line + error.lineno - 1
        raise UserError(f"{file}, line {line}: not valid JSON ({error.msg}, column {error.colno}).", fix) from None


def _checked(file: Path, place: str, row: object) -> tuple[str, Row]:
    if not isinstance(row, dict):
        raise UserError(f"{file}, {place}: not a JSON object.", "Write one JSON object for each task.")
    return place, row
