"""A curve in Braille dots. Each column spans the lowest and highest values that fall into it, so no dip is lost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from rich.text import Text

Series = Mapping[int, float]
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_BLANK = (" ", "cyan")
"""In the curve's own style, so that a row is a few long runs."""
_Cells = dict[tuple[int, int], tuple[str, str]]


@dataclass(frozen=True)
class Chart:
    line: Series
    cursor: int | None = None
    points: Series = field(default_factory=dict)
    other: Series = field(default_factory=dict)
    """Another run's, drawn in plain dots."""
    marks: Mapping[int, str] = field(default_factory=dict)
    """Letters on the axis."""

    def draw(self, width: int, height: int) -> list[Text]:
        every = (self.line, self.points, self.other)
        if not any(every) or height < 4 or width < 20:
            return [Text(""), Text(" Nothing to draw yet." if not any(every) else "", "dim")]
        low, high = _limits([value for each in every for value in each.values() if math.isfinite(value)])
        rows, last = height - 2, max(1, *(step for each in every for step in each))
        labelled = {0, rows - 1, *(round(part * (rows - 1) / 4) for part in ((1, 2, 3) if rows > 12 else (2,)))}
        labels = {row: _label(high - (high - low) * row / max(1, rows - 1), high - low) for row in labelled}
        margin = max(map(len, labels.values())) + 1
        columns = width - margin - 2

        def x_of(step: int) -> int:
            return round(step / last * (2 * columns - 1))

        def dots(series: Series) -> list[tuple[int, int]]:
            finite = [(step, value) for step, value in series.items() if math.isfinite(value)]
            return [(x_of(step), round((high - value) / (high - low) * (4 * rows - 1))) for step, value in finite]

        cells: _Cells = {}
        if self.cursor is not None:
            cells |= {(x_of(self.cursor) // 2, row): ("│", "yellow") for row in range(rows)}
        cells |= {(x // 2, y // 4): ("·", "magenta") for x, y in _joined(dots(self.other))}
        cells |= _braille(_joined(dots(self.line)))
        cells |= {(x // 2, y // 4): ("◆", "green") for x, y in dots(self.points)}
        if self.cursor is not None and self.cursor in self.line:
            cells |= {(x // 2, y // 4): ("●", "yellow") for x, y in dots({self.cursor: self.line[self.cursor]})}
        cells |= {(column, rows): ("─", "dim") for column in range(columns)}
        cells |= {(x_of(step) // 2, rows): (letter, "") for step, letter in self.marks.items() if step <= last}
        broken = (step for step, value in self.line.items() if not math.isfinite(value))
        cells |= {(x_of(step) // 2, rows): ("!", "bold red") for step in broken}
        lines = []
        for row in range(rows + 1):
            line = Text.assemble((labels.get(row, "").rjust(margin) + ("└" if row == rows else "│"), "dim"))
            for style, run in groupby((cells.get((x, row), _BLANK) for x in range(columns)), lambda cell: cell[1]):
                line.append("".join(cell[0] for cell in run), style)
            lines.append(line)
        axis = ""
        for step in range(0, last + 1, _round_step(last * (6 + len(str(last))) / columns)):
            axis = axis.ljust(min(margin + 1 + x_of(step) // 2, width - len(str(step)))) + str(step)
        return [*lines, Text(axis, "dim")]


def _limits(values: list[float]) -> tuple[float, float]:
    low, high = (max(-1e300, min(1e300, each)) for each in (min(values, default=0), max(values, default=1)))
    room = (high - low) * 0.05 or abs(high) * 0.1 or 0.5
    return max(0, low - room) if low >= 0 else low - room, min(1, high + room) if high <= 1 else high + room


def _label(value: float, span: float) -> str:
    return (
        f"{value:.2f}"
        if 0.05 <= span < 10 and abs(value) < 100
        else f"{value:.0f}"
        if 10 <= span < 1e5
        else f"{value:.2g}"
    )


def _round_step(least: float) -> int:
    return next(int(step) for power in range(12) for digit in (1, 2, 5) if (step := digit * 10**power) >= least)


def _joined(dots: list[tuple[int, int]]) -> set[tuple[int, int]]:
    """`dots` run from left to right, and in a long run many share a column."""
    columns = [(x, [y for _, y in same]) for x, same in groupby(dots, lambda dot: dot[0])]
    found = {(x, y) for x, ys in columns for y in range(min(ys), max(ys) + 1)}
    for (x1, before), (x2, after) in pairwise(columns):
        y1, y2 = before[-1], after[0]
        count = max(x2 - x1, abs(y2 - y1))
        found.update((x1 + round((x2 - x1) * at / count), y1 + round((y2 - y1) * at / count)) for at in range(1, count))
    return found


def _braille(dots: set[tuple[int, int]]) -> _Cells:
    bits: dict[tuple[int, int], int] = {}
    for x, y in dots:
        bits[x // 2, y // 4] = bits.get((x // 2, y // 4), 0) | _DOTS[x % 2][y % 4]
    return {cell: (chr(0x2800 + value), "cyan") for cell, value in bits.items()}
