"""A table widget for any number of rows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rich.text import Text
from textual import events

from appliance.tui.widgets.panel import KeyMap, Panel, fit_width
from appliance.utils.text import one_line

Row = TypeVar("Row")
Cells = Sequence[Text | str]
"""The cells of one row. A `str` may be untrusted text. A `Text` must be safe to draw already."""
_WIDE_TABLE = 120
"""From this width on, columns are two spaces apart."""
_MAX_GROWTH = 20


@dataclass(frozen=True)
class Column:
    """The title, width and alignment of one of a table's columns."""

    title: str
    width: int
    right: bool = False
    grow: int = 0
    """Its share of the width that is left over."""
    min_table_width: int = 0
    """The column is left out of a narrower table."""


@dataclass(frozen=True, kw_only=True)
class TableSpec(Generic[Row]):
    """How a table shows, identifies and filters its rows."""

    columns: Sequence[Column]
    cells: Callable[[Row], Cells]
    key: Callable[[Row], Hashable]
    """Identifies a row from one refresh to the next."""
    search_text: Callable[[Row], str]
    """The text that the `/` filter looks at."""
    is_failure: Callable[[Row], bool] | None = None
    """Whether the `!` filter keeps a row."""


def _column_widths(columns: Sequence[Column], room: int) -> list[int]:
    """Share `room` among columns. Only the last grows without bound, so that a row's figures stay near its name."""
    spare = max(0, room - sum(column.width for column in columns))
    shares = sum(column.grow for column in columns) or 1
    widths = [column.width + min(_MAX_GROWTH, spare * column.grow // shares) for column in columns]
    if columns[-1].grow:
        widths[-1] += max(0, room - sum(widths))
    return widths


class Table(Panel, Generic[Row]):
    """A table with a cursor and filters. While rows come and go, the selected row stays at its place on the screen."""

    def __init__(
        self, title: str, spec: TableSpec[Row], empty_text: str, on_move: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(title=title)
        self.empty_text = empty_text
        self.rows: Sequence[Row] = []
        """The rows that pass the filters."""
        self.touched = False
        """Whether the user has moved the cursor."""
        self._spec = spec
        self._after_move = on_move
        self._all_rows: Sequence[Row] = []
        self._cursor = 0
        self._top = 0
        self._filter = ""
        self._failures_only = False

    @property
    def selected(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    @property
    def visible_rows(self) -> Sequence[Row]:
        return self.rows[self._top : self._top + (self.size.height or len(self.rows))]

    @property
    def is_filtered(self) -> bool:
        return bool(self._filter) or self._failures_only

    def show(self, rows: Sequence[Row]) -> None:
        """Replace the rows. The cursor stays with its row if that is among them."""
        previous = self.selected
        self._all_rows = rows
        if self._filter:
            wanted = self._filter.casefold()
            rows = [row for row in rows if wanted in self._spec.search_text(row).casefold()]
        if self._failures_only and self._spec.is_failure:
            rows = list(filter(self._spec.is_failure, rows))
        self.rows = rows
        index = None if previous is None else self._index_of(self._spec.key(previous))
        if index is None:
            index = self._cursor
        self._top += index - self._cursor
        self._set_cursor(index)

    def select(self, key: Hashable) -> None:
        """Put the cursor on the row with this key, if there is one."""
        if (index := self._index_of(key)) is not None:
            self._set_cursor(index)

    def move(self, rows: int) -> None:
        """Move the cursor down by some rows, or up if they are negative."""
        self.touched = True
        self._set_cursor(self._cursor + rows)
        self._after_move()

    def search(self, text: str) -> None:
        """Show only the rows that hold `text`."""
        self._filter = text
        self.show(self._all_rows)
        self._after_move()

    def clear_filter(self) -> None:
        self._failures_only = False
        self.search("")

    def keys(self) -> KeyMap:
        return {"!": self._toggle_failures_only}

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if not offset or not 0 < offset.y <= len(self.rows) - self._top:
            return
        clicked_row = self._top + offset.y - 1  # The first line holds the columns' titles.
        self.move(clicked_row - self._cursor)
        if event.chain > 1:
            self.app.simulate_key("enter")

    def on_mouse_scroll_down(self) -> None:
        self.move(1)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)

    def lines(self, width: int, height: int) -> list[Text]:
        if not self.rows:
            message = "Nothing matches. Esc clears the filter." if self._all_rows else self.empty_text
            return [Text(f" {message}", "dim")]
        self._scroll_to_cursor(visible_rows=max(1, height - 1))
        columns = {index: column for index, column in enumerate(self._spec.columns) if column.min_table_width <= width}
        gap = 2 if width >= _WIDE_TABLE else 1
        widths = _column_widths(list(columns.values()), room=width - 2 - gap * len(columns))

        def draw_row(marker: str, cells: Cells, style: str = "") -> Text:
            line = Text(marker, style)
            for (index, column), column_width in zip(columns.items(), widths, strict=True):
                cell = cells[index]
                text = Text(one_line(cell, 400)) if isinstance(cell, str) else cell
                line.append_text(fit_width(text, column_width, column.right)).append(" " * gap)
            return line

        lines = [draw_row("  ", [column.title for column in self._spec.columns], "bold dim")]
        for index, row in enumerate(self.rows[self._top : self._top + height - 1], self._top):
            if index == self._cursor:
                # The row loses its colours, since in reverse video each would become a background of its own.
                line = fit_width(draw_row("› ", self._spec.cells(row)), width)
                lines.append(Text(line.plain, "reverse"))
            else:
                lines.append(draw_row("  ", self._spec.cells(row)))
        return lines

    def _toggle_failures_only(self) -> None:
        if self._spec.is_failure:
            self._failures_only = not self._failures_only
        self.search(self._filter)

    def _scroll_to_cursor(self, visible_rows: int) -> None:
        self._top = max(0, min(self._top, self._cursor), self._cursor - visible_rows + 1)

    def _index_of(self, key: Hashable) -> int | None:
        return next((index for index, row in enumerate(self.rows) if self._spec.key(row) == key), None)

    def _set_cursor(self, index: int) -> None:
        """Put the cursor on a row, and show the filters and its position in the subtitle."""
        self._cursor = max(0, min(index, len(self.rows) - 1))
        parts = []
        if self._failures_only:
            parts.append("failures only")
        if self._filter:
            parts.append(f"/{self._filter}")
        parts.append(f"{self._cursor + 1}/{len(self.rows)}" if self.rows else "")
        self.set_titles(subtitle=" · ".join(parts))
        self.redraw()
