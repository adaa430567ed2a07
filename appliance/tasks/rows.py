"""Reading the rows of one JSON Lines, JSON, CSV or Parquet file."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeGuard

import orjson

from appliance.errors import UserError
from appliance.tasks.streams import CHUNK_BYTES, check_count, check_length, check_size, text_lines
from appliance.tasks.tables import table_rows
from appliance.utils.files import is_table

Row = Mapping[str, object]


def read_rows(file: Path) -> Iterator[tuple[str, Row]]:
    """Yield each row with its place, such as `line 3` or `row 3`.

    The content decides which form the file has, but CSV also needs its name.
    """
    try:
        with file.open("rb", buffering=CHUNK_BYTES) as stream:
            check_size(file, os.fstat(stream.fileno()).st_size)
            assert isinstance(stream, io.BufferedReader)
            for count, placed_row in enumerate(_detect_and_read(file, stream), 1):
                check_count(file, count)
                yield placed_row
    except OSError as error:
        raise UserError(f"Cannot read the file {file}: {error.strerror}.", "Check the path.") from error


def _detect_and_read(file: Path, stream: io.BufferedReader) -> Iterator[tuple[str, Row]]:
    if stream.peek().startswith(b"PAR1"):
        from appliance.tasks.parquet import parquet_rows

        return parquet_rows(file)
    lines = text_lines(file, stream)
    number, first = _first_line(file, lines)
    if first.startswith("version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer, not the data.", "Run `git lfs pull` in its repository.")
    if "\0" in first[:64]:
        raise UserError(f"The file {file} is neither UTF-8 text nor Parquet.", "Save it as one of them.")
    if is_table(file.name) and not first.lstrip().startswith(("{", "[")):
        return table_rows(file, number, first, lines)
    return _json_rows(file, number, chain([first], lines))


def _first_line(file: Path, lines: Iterator[str]) -> tuple[int, str]:
    """Return the first line that is not blank, with its number."""
    for number, line in enumerate(lines, 1):
        if _strip(line):
            return number, line
        check_count(file, number)
    return 1, ""


def _strip(line: str) -> str:
    """Strip white space and byte order marks, which files joined with `cat` keep."""
    return line.lstrip("\ufeff").strip()


def _json_rows(file: Path, first_line: int, lines: Iterator[str]) -> Iterator[tuple[str, Row]]:
    blank = 0
    for number, line in enumerate(lines, first_line):
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not (text := _strip(line)):
                blank += 1
                check_count(file, blank)
                continue
            if number == first_line and _begins_document(file, text):
                yield from _document_rows(file, _read_document(file, number, text, lines))
                return
            fix = "Write one whole JSON object on each line. The name of a CSV file ends in .csv."
            row = _parse_json(file, number, text, fix)
        if number == first_line and (isinstance(row, list) or _is_by_column(row)):
            yield from _document_rows(file, row)
        else:
            yield _require_object(file, f"line {number}", row)


def _begins_document(file: Path, first_line: str) -> bool:
    """Return whether a line that is not JSON by itself begins a document of several lines."""
    if first_line.startswith("[") or first_line == "{":
        return True
    return ".json" in map(str.lower, file.suffixes[-2:]) and first_line[0] == "{" and first_line[-1] != "}"


def _read_document(file: Path, first_line: int, start: str, rest: Iterator[str]) -> object:
    data = bytearray(f"{start}\n".encode())
    for line in rest:
        data += line.encode()
        check_length(file, len(data))
    return _parse_json(file, first_line, data, "Write one array of objects, or one whole object on each line.")


def _is_by_column(document: object) -> TypeGuard[dict[str, dict[str, object]]]:
    """Return whether it is a table as `DataFrame.to_json` writes it by default."""
    if not (isinstance(document, dict) and "instance_id" in document):
        return False
    return all(isinstance(cells, dict) for cells in document.values())


def _document_rows(file: Path, document: object) -> Iterator[tuple[str, Row]]:
    if _is_by_column(document):
        columns = document.items()
        document = [{name: cells.get(index) for name, cells in columns} for index in document["instance_id"]]
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield _require_object(file, f"row {number}", row)


def _parse_json(file: Path, first_line: int, text: str | bytearray, fix: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        # Python's json writes NaN for an empty cell of pandas. orjson checks the rest as strictly as ever.
        with suppress(ValueError, TypeError, RecursionError):
            if error.doc[error.pos :].startswith("NaN"):
                return orjson.loads(orjson.dumps(json.loads(text)))
        line = first_line + error.lineno - 1
        raise UserError(f"{file}, line {line}: not valid JSON ({error.msg}, column {error.colno}).", fix) from None


def _require_object(file: Path, place: str, row: object) -> tuple[str, Row]:
    if not isinstance(row, dict):
        raise UserError(f"{file}, {place}: not a JSON object.", "Write one JSON object for each row.")
    return place, row
