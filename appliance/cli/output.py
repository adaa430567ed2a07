"""Printing. Results go to standard output and progress to standard error, both without control characters."""

import dataclasses
import json
import sys
import time
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from appliance.utils.progress import Progress
from appliance.utils.text import one_line, printable, with_launch_command

if TYPE_CHECKING:
    from appliance.evaluation.statistics import Estimate

EXIT_INTERRUPTED = 130
_MAX_CHARACTERS = 1_000_000
_REPEAT_SECONDS = 5
_LINES_AT_ONCE = 200


def show(text: str = "") -> None:
    """Print a result to standard output."""
    _write(sys.stdout, text)


def say(text: str) -> None:
    """Print progress, a warning or an error to standard error."""
    _write(sys.stderr, text)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_jsonable))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = [list(headings)]
    table += [["-" if cell is None else one_line(str(cell), 400) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    for start in range(0, len(lines), _LINES_AT_ONCE):
        show("\n".join(lines[start : start + _LINES_AT_ONCE]))


def local_minute(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def score_and_interval(estimate: "Estimate") -> tuple[str, str]:
    """An estimate and its confidence interval, as percentages."""
    return f"{estimate.value:.1%}", f"{estimate.low:.1%} to {estimate.high:.1%}"


def progress_printer() -> Progress:
    """Return a progress callback that prints each activity when it begins, and then every few seconds."""
    from appliance.sandbox.images.sizes import size_text

    printed_at: dict[str, float] = {}

    def progress(detail: str, done: int = 0, total: int = 0) -> None:
        if detail not in printed_at or time.monotonic() - printed_at[detail] >= _REPEAT_SECONDS:
            printed_at[detail] = time.monotonic()
            say(f"{detail} ({size_text(done)} of {size_text(total)})" if total else detail)

    return progress


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    safe_text = printable(with_launch_command(text), _MAX_CHARACTERS)
    print(safe_text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _jsonable(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if isinstance(value, array) else str(value)
