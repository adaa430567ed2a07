"""A widget that scrolls through text of any size. A line is made safe, and wrapped, only when it comes into view."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from rich.cells import chop_cells
from rich.text import Text

from appliance.tui.widgets.panel import ALL_THE_WAY, KeyMap, Panel
from appliance.utils.text import printable

Line = tuple[str, str] | Text
"""Either untrusted text with a style, or a `Text` that is safe to draw already."""
_MAX_LINE_LENGTH = 4000
_MAX_TEXT_LENGTH = 400_000


def lines_of(text: str, style: str | Callable[[str], str] = "") -> list[Line]:
    """Split untrusted text into lines. Of a huge text, only the beginning and the end are kept."""
    if not text:
        return []
    if len(text) > _MAX_TEXT_LENGTH:
        half = _MAX_TEXT_LENGTH // 2
        gap = (f"[... {len(text) - _MAX_TEXT_LENGTH:,} characters are left out ...]", "bold yellow")
        return [*lines_of(text[:half], style), gap, *lines_of(text[-half:], style)]
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    return [(line, style if isinstance(style, str) else style(line)) for line in lines]


def heading(text: str) -> Line:
    return f"── {text}", "bold cyan"


def section_lines(sections: Mapping[str, Sequence[Line]]) -> list[Line]:
    """Put each section under its title, with an empty line between two sections."""
    lines: list[Line] = []
    for title, section in sections.items():
        if lines:
            lines.append(Text())
        lines += [heading(title), *section]
    return lines


def line_text(line: Line) -> str:
    return line.plain if isinstance(line, Text) else line[0]


def _wrap_offsets(text: str, width: int) -> list[int]:
    """Where to wrap a line. ASCII text wraps after a space, if there is one in the second half of the row."""
    if not text.isascii():
        return list(accumulate(map(len, chop_cells(text, width))))[:-1]
    offsets = []
    start = 0
    while start + width < len(text):
        space = text.rfind(" ", start + width // 2, start + width)
        start = space + 1 if space >= 0 else start + width
        offsets.append(start)
    return offsets


class _Position(NamedTuple):
    """A line of the content, and one of the rows that the line wraps into."""

    line: int
    row: int = 0


_START = _Position(0)


class Pager(Panel):
    """A box that scrolls through lines of text, searches them, and can follow their end."""

    def __init__(self, title: str) -> None:
        super().__init__(title=title)
        self.content: Sequence[Line] = []
        self.header = ""
        """A trusted line that stays at the top."""
        self.following = False
        """Whether the end stays in view. Scrolling up turns it off."""
        self.touched = False
        """Whether the user has scrolled or searched since the content was last shown from the top."""
        self._top = _START
        self._search_text = ""
        self._not_found = False

    def show(self, content: Sequence[Line], from_top: bool = False) -> None:
        self.content = content
        if from_top:
            self._top = _START
            self.touched = False
        self._update_view()

    def keep_place(self, boundary: int, added_lines: int) -> None:
        """Keep the same text in view after the content above line `boundary` has grown by `added_lines`."""
        if self._top.line >= boundary > 0:
            self._top = _Position(self._top.line + added_lines, self._top.row)

    def move(self, rows: int) -> None:
        """Scroll down by some rows, or up if they are negative."""
        if rows <= 0:
            self.following = False
        self.touched = True
        if abs(rows) >= ALL_THE_WAY:
            self._top = self._last_top() if rows > 0 else _START
        else:
            # A search may have left the view beyond the last full screen. It need not jump back from there.
            furthest = max(self._top, self._last_top())
            self._top = min(self._position_after(self._top, rows), furthest)
        self._update_view()

    def go_to(self, line: int) -> None:
        self._jump(min(_Position(line), self._last_top()))
        self._update_view()

    def follow(self, following: bool) -> None:
        self.following = following
        self.touched = False
        self._update_view()

    def search(self, text: str) -> None:
        self._search_text = text
        self._go_to_match(direction=1, skip=0)

    def keys(self) -> KeyMap:
        return {
            "n": lambda: self._go_to_match(direction=1, skip=1),
            "N": lambda: self._go_to_match(direction=-1, skip=1),
        }

    @property
    def is_filtered(self) -> bool:
        """Whether a search is active."""
        return bool(self._search_text)

    def clear_filter(self) -> None:
        self.search("")

    def on_resize(self) -> None:
        self._update_view()

    def on_mouse_scroll_down(self) -> None:
        self.move(3)

    def on_mouse_scroll_up(self) -> None:
        self.move(-3)

    def lines(self, width: int, height: int) -> list[Text]:
        if self.following or self._top.line >= len(self.content):
            self._top = self._last_top()
        line, hidden_rows = self._top
        rows: list[Text] = []
        while line < len(self.content) and len(rows) < hidden_rows + height:
            rows += self._wrap(line)
            line += 1
        rows = rows[hidden_rows:]
        if self.header:
            rows.insert(0, Text(self.header, "bold dim"))
        return [Text.assemble(" ", row) for row in rows[:height]]

    def _jump(self, top: _Position) -> None:
        self._top = top
        self.following = False
        self.touched = True

    def _go_to_match(self, direction: int, skip: int) -> None:
        """Bring the next line that matches the search to the top. The search begins `skip` lines from the top."""
        line = self._find_match(direction, skip) if self._search_text else None
        if line is not None:
            self._jump(_Position(line))
        self._not_found = bool(self._search_text) and line is None
        self._update_view()

    def _find_match(self, direction: int, skip: int) -> int | None:
        """The index of the next line that matches. The search wraps around at the ends."""
        wanted = self._search_text.lower()
        total = len(self.content)
        for distance in range(skip, total + skip):
            line = (self._top.line + direction * distance) % total
            if wanted in line_text(self.content[line]).lower():
                return line
        return None

    def _wrap(self, index: int) -> list[Text]:
        """The rows of one line: made safe, with the search's matches marked, and wrapped."""
        line = self.content[index]
        if isinstance(line, Text):
            text = line.copy()
        else:
            untrusted, style = line
            text = Text(printable(untrusted, _MAX_LINE_LENGTH).expandtabs(4), style)
        if self._search_text:
            text.highlight_regex(re.compile(re.escape(self._search_text), re.IGNORECASE), "reverse")
        width = max(2, self.size.width - 1)
        if text.cell_len <= width:
            return [text]
        return list(text.divide(_wrap_offsets(text.plain, width)))

    def _position_after(self, start: _Position, rows: int) -> _Position:
        line = start.line
        row = start.row + rows
        while row < 0 and line > 0:
            line -= 1
            row += len(self._wrap(line))
        while line < len(self.content):
            rows_in_line = len(self._wrap(line))
            if row < rows_in_line:
                break
            line += 1
            row -= rows_in_line
        return _Position(line, max(0, row))

    def _last_top(self) -> _Position:
        """The top of the view when the end of the content is at its bottom."""
        height = self.size.height - 1 if self.header else self.size.height
        return self._position_after(_Position(len(self.content)), -max(1, height))

    def _update_view(self) -> None:
        """Redraw, and show the search and the position in the subtitle."""
        self.redraw()
        parts = []
        if self._search_text:
            parts.append(f"/{self._search_text} not found" if self._not_found else f"/{self._search_text}")
        if self.following:
            parts.append("following")
        elif len(self.content) > self.size.height > 0 or self._top != _START:
            parts.append(f"line {self._top.line + 1}/{len(self.content)}")
        self.set_titles(subtitle=" · ".join(parts))
