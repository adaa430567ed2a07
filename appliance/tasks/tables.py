"""Reading the rows of a CSV or TSV file. Every value is text, and a format decides what it spells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from appliance.errors import UserError
from appliance.tasks.streams import VALUE_LIMIT_MIB, check_count
from appliance.utils.files import MIB
from appliance.utils.text import one_line

_DELIMITERS = ",\t;|"
_FOR_EXCEL = re.compile(r'"?sep=.?"?')
"""A first line that tells Excel the delimiter."""
_FIX = "Put the columns' names on the first line, and quote each value that holds a delimiter, a quote or a line break."


def table_rows(file: Path, header_line: int, header: str, rest: Iterator[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with the line on which it begins."""
    if _FOR_EXCEL.fullmatch(header.strip()):
        header_line += 1
        header = next(rest, "")
    records = _records(file, header_line, header, rest)
    _, header_values = next(records, (0, []))
    names = [name.strip() for name in header_values]
    # pandas gives the column of its index no name.
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise UserError(f"{file} has the column {one_line(repeated[0])!r} twice.", "Remove or rename one of them.")
    for line, values in records:
        if len(values) != len(names):
            cause = f"{file}, line {line}: the row has {len(values)} values, but there are {len(names)} columns."
            raise UserError(cause, _FIX)
        row = {name: value for name, value in zip(names, values, strict=True) if name}
        # Files joined with `cat` repeat their header.
        if any(name != value.lstrip("\ufeff") for name, value in row.items()):
            yield f"line {line}", row


def _records(file: Path, header_line: int, header: str, rest: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the values of each record that is not blank."""
    # The default of 128 KiB is less than many patches.
    csv.field_size_limit(VALUE_LIMIT_MIB * MIB)
    delimiter = max(_DELIMITERS, key=header.count)
    # Unless the header shows that a space follows each delimiter, a space is part of its value.
    spaced = f"{delimiter} " in header
    reader = csv.reader(chain([header], rest), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = header_line
    try:
        for count, values in enumerate(reader):
            check_count(file, count)
            if any(value.strip() for value in values):
                yield line, values
            line = header_line + reader.line_num
    except csv.Error as error:
        raise UserError(f"{file}, line {line}: not valid CSV ({error}).", _FIX) from None
