"""Scrolls through text of any size. A line is made safe, and wrapped, only when it comes into view."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate

from rich.cells import chop_cells
from rich.text import Text

from appliance.tui.widgets.panel import Panel
from appliance.utils.text import printable

Line = tuple[str, str] | Text
"""Outside text with a style, or text that is safe already."""
_LINE_LENGTH, _TEXT_LENGTH = 4000, 400_000


def lines_of(text: str, style: str | Callable[[str], str] = "") -> list[Line]:
    """Of a huge text, the beginning and the end."""
    if len(text) > _TEXT_LENGTH:
        half = _TEXT_LENGTH // 2
        gap = (f"[... {len(text) - _TEXT_LENGTH:,} characters are left out ...]", "bold yellow")
        return [*lines_of(text[:half], style), gap, *lines_of(text[-half:], style)]
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n") if text else []
    return [(line, style if isinstance(style, str) else style(line)) for line in lines]


def plain(line: Line) -> str:
    return line.plain if isinstance(line, Text) else line[0]


def _breaks(text: str, width: int) -> list[int]:
    """After a space, where there is one in the second half of the row."""
    if not text.isascii():
        return list(accumulate(map(len, chop_cells(text, width))))[:-1]
    found = [0]
    while (start := found[-1]) + width < len(text):
        found.append(text.rfind(" ", start + width // 2, start + width) + 1 or start + width)
    return found[1:]


class Pager(Panel):
    def __init__(self, title: str) -> None:
        super().__init__(title=title)
        self.content: Sequence[Line] = []
        self.header = ""
        """A line of our own that stays at the top."""
        self.following = False
        """Whether the end stays in view. Scrolling up turns it off."""
        self._top = (0, 0)
        """A line, and a row of that line."""
        self._wanted, self._missing = "", False
        self.touched = False
        """Whether someone has scrolled or searched since it was last shown from the top."""

    def show(self, content: Sequence[Line], from_top: bool = False) -> None:
        self.content = content
        if from_top:
            self._top, self.touched = (0, 0), False
        self._changed()

    def shift(self, below: int, lines: int) -> None:
        """Keeps the reader's place when what lies above line `below` has grown by `lines`."""
        if self._top[0] >= below > 0:
            self._top = (self._top[0] + lines, self._top[1])

    def move(self, rows: int) -> None:
        self.following &= rows > 0
        self.touched = True
        if abs(rows) > 10**6:
            self._top = self._end() if rows > 0 else (0, 0)
        else:
            self._top = min(self._moved(self._top, rows), max(self._top, self._end()))
        self._changed()

    def go_to(self, line: int) -> None:
        self._top, self.following, self.touched = min((line, 0), self._end()), False, True
        self._changed()

    def follow(self, following: bool) -> None:
        self.following, self.touched = following, False
        self._changed()

    def search(self, text: str) -> None:
        self._wanted = text
        self.find(1, here=True)

    def find(self, direction: int, here: bool = False) -> None:
        """Brings the next line that matches to the top, going round at the ends."""
        total, wanted = len(self.content), self._wanted.lower()
        places = ((self._top[0] + direction * step) % total for step in range(not here, total + (not here)))
        found = (
            next((at for at in places if wanted in plain(self.content[at]).lower()), None) if wanted and total else None
        )
        if found is not None:
            self._top, self.following, self.touched = (found, 0), False, True
        self._missing = bool(wanted) and found is None
        self._changed()

    @property
    def narrowed(self) -> bool:
        return bool(self._wanted)

    def widen(self) -> None:
        self.search("")

    def on_resize(self) -> None:
        self._changed()

    def on_mouse_scroll_down(self) -> None:
        self.move(3)

    def on_mouse_scroll_up(self) -> None:
        self.move(-3)

    def lines(self, width: int, height: int) -> list[Text]:
        if self.following or self._top[0] >= len(self.content):
            self._top = self._end()
        (at, skipped), rows = self._top, list[Text]()
        while at < len(self.content) and len(rows) < skipped + height:
            rows += self._rows(at)
            at += 1
        rows = [Text(self.header, "bold dim")] * bool(self.header) + rows[skipped:]
        return [Text.assemble(" ", row) for row in rows[:height]]

    def _rows(self, at: int) -> list[Text]:
        line, width = self.content[at], max(2, self.size.width - 1)
        text = line.copy() if isinstance(line, Text) else Text(printable(line[0], _LINE_LENGTH).expandtabs(4), line[1])
        if self._wanted:
            text.highlight_regex(re.compile(re.escape(self._wanted), re.IGNORECASE), "reverse")
        if text.cell_len <= width:
            return [text]
        return list(text.divide(_breaks(text.plain, width)))

    def _moved(self, start: tuple[int, int], rows: int) -> tuple[int, int]:
        at, row = start[0], start[1] + rows
        while row < 0 and at > 0:
            at -= 1
            row += len(self._rows(at))
        while at < len(self.content) and row >= (count := len(self._rows(at))):
            at, row = at + 1, row - count
        return at, max(0, row)

    def _end(self) -> tuple[int, int]:
        return self._moved((len(self.content), 0), -max(1, self.size.height - bool(self.header)))

    def _changed(self) -> None:
        self.redraw()
        long = len(self.content) > self.size.height > 0 or self._top != (0, 0)
        search = self._wanted and f"/{self._wanted}{' not found' * self._missing}"
        place = "following" if self.following else f"line {self._top[0] + 1}/{len(self.content)}" * long
        self.entitle(subtitle=" · ".join(filter(None, [search, place])))
