"""A line chart in Braille dots. Each column spans the lowest and highest values in it, so that no dip is lost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from rich.text import Text

Series = Mapping[int, float]
"""Values by step."""
_Dot = tuple[int, int]
"""The x and y of a Braille dot. A character cell is two dots wide and four high."""
_Cells = dict[tuple[int, int], tuple[str, str]]
"""The character and the style of cells, by column and row."""

_BRAILLE_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_EMPTY_BRAILLE = 0x2800
_BLANK = (" ", "cyan")
"""An empty cell has the curve's own style, so that a row is a few long runs of one style."""
_LARGEST = 1e300


@dataclass(frozen=True)
class _Scale:
    """Maps steps and values to the dots of a plot area."""

    low: float
    high: float
    last_step: int
    columns: int
    rows: int

    def x(self, step: int) -> int:
        return round(step / self.last_step * (2 * self.columns - 1))

    def column(self, step: int) -> int:
        return self.x(step) // 2

    def dots(self, series: Series) -> list[_Dot]:
        """The dots of the finite values."""
        span = self.high - self.low
        bottom = 4 * self.rows - 1
        return [
            (self.x(step), round((self.high - value) / span * bottom))
            for step, value in series.items()
            if math.isfinite(value)
        ]


@dataclass(frozen=True)
class Chart:
    """A curve over steps, with a cursor, separate points, another run's curve and marks on the axis."""

    line: Series
    cursor: int | None = None
    points: Series = field(default_factory=dict)
    overlay: Series = field(default_factory=dict)
    """Another run's curve, which is drawn in plain dots."""
    marks: Mapping[int, str] = field(default_factory=dict)
    """Letters on the axis, by step."""

    def draw(self, width: int, height: int) -> list[Text]:
        all_series = (self.line, self.points, self.overlay)
        if not any(all_series):
            return [Text(""), Text(" Nothing to draw yet.", "dim")]
        if height < 4 or width < 20:
            return [Text(""), Text("", "dim")]
        low, high = _limits([value for series in all_series for value in series.values() if math.isfinite(value)])
        last_step = max(1, *(step for series in all_series for step in series))
        rows = height - 2
        labels = _value_labels(low, high, rows)
        margin = max(map(len, labels.values())) + 1
        scale = _Scale(low=low, high=high, last_step=last_step, columns=width - margin - 2, rows=rows)
        cells = self._plot_cells(scale) | self._axis_cells(scale)
        lines = []
        for row in range(rows + 1):
            edge = "└" if row == rows else "│"
            line = Text.assemble((labels.get(row, "").rjust(margin) + edge, "dim"))
            row_cells = (cells.get((column, row), _BLANK) for column in range(scale.columns))
            for style, same_style in groupby(row_cells, lambda cell: cell[1]):
                line.append("".join(character for character, _ in same_style), style)
            lines.append(line)
        return [*lines, _step_labels(scale, margin, width)]

    def _plot_cells(self, scale: _Scale) -> _Cells:
        """The cells above the axis. What is added later covers what was added before."""
        cells: _Cells = {}
        if self.cursor is not None:
            cells |= {(scale.column(self.cursor), row): ("│", "yellow") for row in range(scale.rows)}
        cells |= {(x // 2, y // 4): ("·", "magenta") for x, y in _connect(scale.dots(self.overlay))}
        cells |= _braille(_connect(scale.dots(self.line)))
        cells |= {(x // 2, y // 4): ("◆", "green") for x, y in scale.dots(self.points)}
        if self.cursor is not None and self.cursor in self.line:
            at_cursor = scale.dots({self.cursor: self.line[self.cursor]})
            cells |= {(x // 2, y // 4): ("●", "yellow") for x, y in at_cursor}
        return cells

    def _axis_cells(self, scale: _Scale) -> _Cells:
        """The horizontal axis, with the marks, and with `!` where the curve is not finite."""
        row = scale.rows
        cells = {(column, row): ("─", "dim") for column in range(scale.columns)}
        for step, letter in self.marks.items():
            if step <= scale.last_step:
                cells[scale.column(step), row] = (letter, "")
        for step, value in self.line.items():
            if not math.isfinite(value):
                cells[scale.column(step), row] = ("!", "bold red")
        return cells


def _limits(values: list[float]) -> tuple[float, float]:
    """The range of the vertical axis. It leaves room around the values, but not past 0 or 1 if they stay inside."""
    low = _clamp(min(values, default=0))
    high = _clamp(max(values, default=1))
    room = (high - low) * 0.05 or abs(high) * 0.1 or 0.5
    bottom = max(0, low - room) if low >= 0 else low - room
    top = min(1, high + room) if high <= 1 else high + room
    return bottom, top


def _clamp(value: float) -> float:
    """Limit a value so that a difference of two cannot overflow."""
    return max(-_LARGEST, min(_LARGEST, value))


def _value_labels(low: float, high: float, rows: int) -> dict[int, str]:
    """The labels of the vertical axis, by row."""
    quarters = (0, 1, 2, 3, 4) if rows > 12 else (0, 2, 4)
    labelled_rows = {round(quarter * (rows - 1) / 4) for quarter in quarters}
    span = high - low
    return {row: _value_label(high - span * row / max(1, rows - 1), span) for row in labelled_rows}


def _value_label(value: float, span: float) -> str:
    if 0.05 <= span < 10 and abs(value) < 100:
        return f"{value:.2f}"
    if 10 <= span < 1e5:
        return f"{value:.0f}"
    return f"{value:.2g}"


def _step_labels(scale: _Scale, margin: int, width: int) -> Text:
    """The line of step numbers under the axis."""
    columns_per_label = 6 + len(str(scale.last_step))
    interval = _round_interval(scale.last_step * columns_per_label / scale.columns)
    text = ""
    for step in range(0, scale.last_step + 1, interval):
        start = min(margin + 1 + scale.column(step), width - len(str(step)))
        text = text.ljust(start) + str(step)
    return Text(text, "dim")


def _round_interval(at_least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20, 50 and so on that is large enough."""
    intervals = (int(digit * 10**power) for power in range(12) for digit in (1, 2, 5))
    return next(interval for interval in intervals if interval >= at_least)


def _connect(dots: list[_Dot]) -> set[_Dot]:
    """The dots of a line through `dots`, which run from left to right. In a long run, many have the same x."""
    columns = [(x, [y for _, y in same_x]) for x, same_x in groupby(dots, lambda dot: dot[0])]
    line = {(x, y) for x, ys in columns for y in range(min(ys), max(ys) + 1)}
    for (left_x, left_ys), (right_x, right_ys) in pairwise(columns):
        left_y = left_ys[-1]
        dx = right_x - left_x
        dy = right_ys[0] - left_y
        count = max(dx, abs(dy))
        line.update((left_x + round(dx * part / count), left_y + round(dy * part / count)) for part in range(1, count))
    return line


def _braille(dots: set[_Dot]) -> _Cells:
    bits: dict[tuple[int, int], int] = {}
    for x, y in dots:
        cell = (x // 2, y // 4)
        bits[cell] = bits.get(cell, 0) | _BRAILLE_BITS[x % 2][y % 4]
    return {cell: (chr(_EMPTY_BRAILLE + value), "cyan") for cell, value in bits.items()}
