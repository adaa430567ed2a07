"""Printing. Results go to standard output and progress to standard error; outside text stays text in both."""

import dataclasses
import json
import sys
import time
from array import array
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TextIO

import typer

from appliance.utils.progress import Progress
from appliance.utils.text import as_launched, one_line, printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunName = Annotated[str | None, typer.Argument(metavar="RUN", help="A run's name or folder. Default: the latest.")]
RecipeWords = Annotated[
    list[str] | None, typer.Argument(metavar="RECIPE KEY=VALUE", help="A shipped recipe or a file, and changes.")
]
_LIMIT = 1_000_000
_REPEAT_SECONDS = 5
_LINES_AT_ONCE = 200


def show(text: str = "") -> None:
    _write(sys.stdout, text)


def say(text: str) -> None:
    _write(sys.stderr, text)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_plain))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(headings), *(["-" if cell is None else one_line(str(cell), 400) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    for start in range(0, len(lines), _LINES_AT_ONCE):
        show("\n".join(lines[start : start + _LINES_AT_ONCE]))


def progress_lines() -> Progress:
    """Says each activity when it begins, and then every few seconds."""
    from appliance.sandbox.images.sizes import size_text

    said: dict[str, float] = {}

    def progress(detail: str, done: int = 0, total: int = 0) -> None:
        if detail not in said or time.monotonic() - said[detail] >= _REPEAT_SECONDS:
            said[detail] = time.monotonic()
            say(f"{detail} ({size_text(done)} of {size_text(total)})" if total else detail)

    return progress


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(
        printable(as_launched(text), _LIMIT).encode(encoding, "backslashreplace").decode(encoding),
        file=stream,
        flush=True,
    )


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if isinstance(value, array) else str(value)
