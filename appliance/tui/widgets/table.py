"""A table of any length. The cursor stays with its row, and that row in its place, while others come and go."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rich.text import Text
from textual import events

from appliance.tui.widgets.panel import Panel, fitted
from appliance.utils.text import one_line

T = TypeVar("T")
_ROOMY, _MOST_GROWTH = 120, 20
Cells = Sequence[Text | str]
"""A `str` may be outside text. A `Text` must be safe already."""


@dataclass(frozen=True)
class Column:
    title: str
    width: int
    right: bool = False
    grow: int = 0
    """Its share of the width that is left over."""
    least: int = 0
    """The column is left out of a narrower table."""


@dataclass(frozen=True)
class Rows(Generic[T]):
    columns: Sequence[Column]
    cells: Callable[[T], Cells]
    key: Callable[[T], Hashable]
    words: Callable[[T], str]
    """What a filter looks at."""
    failing: Callable[[T], bool] | None = None


def _widths(columns: Sequence[Column], room: int) -> list[int]:
    """Only the last column grows without bound, so that a row's figures stay near its name."""
    spare, shares = max(0, room - sum(each.width for each in columns)), sum(each.grow for each in columns) or 1
    widths = [each.width + min(_MOST_GROWTH, spare * each.grow // shares) for each in columns]
    if columns[-1].grow:
        widths[-1] += max(0, room - sum(widths))
    return widths


class Table(Panel, Generic[T]):
    def __init__(self, title: str, rows: Rows[T], empty: str, moved: Callable[[], None] = lambda: None) -> None:
        super().__init__(title=title)
        self.kind, self.empty, self._moved = rows, empty, moved
        self.rows: Sequence[T] = []
        self._all: Sequence[T] = []
        self._cursor = self._top = 0
        self.touched = False
        """Whether someone has moved the cursor."""
        self._filter, self._failures_only = "", False

    @property
    def selected(self) -> T | None:
        return self.rows[self._cursor] if self.rows else None

    @property
    def in_view(self) -> Sequence[T]:
        return self.rows[self._top : self._top + (self.size.height or len(self.rows))]

    def show(self, rows: Sequence[T]) -> None:
        before, self._all = self.selected, rows
        if self._filter:
            rows = [row for row in rows if self._filter.casefold() in self.kind.words(row).casefold()]
        if self._failures_only and self.kind.failing:
            rows = list(filter(self.kind.failing, rows))
        self.rows = rows
        place = None if before is None else self._place(self.kind.key(before))
        self._top += 0 if place is None else place - self._cursor
        self._go(self._cursor if place is None else place)

    def select(self, key: Hashable) -> None:
        if (place := self._place(key)) is not None:
            self._go(place)

    def move(self, rows: int) -> None:
        self.touched = True
        self._go(self._cursor + rows)
        self._moved()

    def search(self, text: str) -> None:
        self._filter = text
        self.show(self._all)
        self._moved()

    def toggle_failures(self) -> None:
        self._failures_only = not self._failures_only and bool(self.kind.failing)
        self.search(self._filter)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and 0 < offset.y <= len(self.rows) - self._top:
            self.move(self._top + offset.y - 1 - self._cursor)
            if event.chain > 1:
                self.app.simulate_key("enter")

    def on_mouse_scroll_down(self) -> None:
        self.move(1)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)

    def lines(self, width: int, height: int) -> list[Text]:
        if not self.rows:
            return [Text(" Nothing matches. Esc clears the filter." if self._all else f" {self.empty}", "dim")]
        self._top = max(0, min(self._top, self._cursor), self._cursor - max(1, height - 1) + 1)
        columns = [(place, each) for place, each in enumerate(self.kind.columns) if each.least <= width]
        gap = 2 if width >= _ROOMY else 1
        widths = _widths([each for _, each in columns], width - 2 - gap * len(columns))

        def line(start: str, cells: Cells, style: str) -> Text:
            made = Text(start, style)
            for (place, column), room in zip(columns, widths, strict=True):
                cell = cells[place]
                text = Text(one_line(cell, 400)) if isinstance(cell, str) else cell
                made.append_text(fitted(text, room, column.right)).append(" " * gap)
            # Under the cursor, each colour would become a background of its own.
            return Text(fitted(made, width).plain, style) if style == "reverse" else made

        shown = enumerate(self.rows[self._top : self._top + height - 1], self._top)
        return [
            line("  ", [each.title for each in self.kind.columns], "bold dim"),
            *(
                line("› ", self.kind.cells(row), "reverse")
                if place == self._cursor
                else line("  ", self.kind.cells(row), "")
                for place, row in shown
            ),
        ]

    @property
    def narrowed(self) -> bool:
        return bool(self._filter) or self._failures_only

    def widen(self) -> None:
        self._failures_only = False
        self.search("")

    def _place(self, key: Hashable) -> int | None:
        return next((place for place, row in enumerate(self.rows) if self.kind.key(row) == key), None)

    def _go(self, place: int) -> None:
        self._cursor = max(0, min(place, len(self.rows) - 1))
        where = f"{self._cursor + 1}/{len(self.rows)}" if self.rows else ""
        self.entitle(
            subtitle=f"{'failures only · ' * self._failures_only}{self._filter and f'/{self._filter} · '}{where}"
        )
        self.redraw()
