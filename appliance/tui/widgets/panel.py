"""A box whose lines come from a function of its size."""

from collections.abc import Callable, Sequence

from rich.segment import Segment
from rich.text import Text
from textual.content import Content
from textual.strip import Strip
from textual.widget import Widget

from appliance.utils.text import printable

Draw = Callable[[int, int], Sequence[Text]]


class Panel(Widget):
    DEFAULT_CSS = """
    Panel { height: 1fr; }
    Panel.boxed { border: round $foreground 35%; border-title-color: $foreground; border-title-style: bold;
        border-subtitle-color: $foreground 70%; }
    """

    def __init__(self, draw: Draw | None = None, title: str = "", name: str | None = None) -> None:
        super().__init__(id=name, classes="boxed" if title else "")
        self._draw: Draw = draw or (lambda _width, _height: [])
        self._drawn: tuple[object, Sequence[Text]] = (None, [])
        self._titles = ("", "")
        self.entitle(title)

    def entitle(self, title: str | None = None, subtitle: str | None = None) -> None:
        old = self._titles
        self._titles = (old[0] if title is None else title, old[1] if subtitle is None else subtitle)
        if self._titles != old:
            self.border_title, self.border_subtitle = (
                Content(printable(each, 200).replace("\n", " ").expandtabs(1)) for each in self._titles
            )

    def lines(self, width: int, height: int) -> Sequence[Text]:
        return self._draw(width, height)

    def redraw(self) -> None:
        """Costs the terminal nothing if the lines are the same."""
        if not self.size:
            self._drawn = (None, [])
            self.refresh()
            return
        lines = self.lines(*self.size)
        if self._drawn[0] != self.size or list(map(_looks, lines)) != list(map(_looks, self._drawn[1])):
            self._drawn = (self.size, lines)
            self.refresh()

    def render_line(self, y: int) -> Strip:
        if self._drawn[0] != self.size:
            self._drawn = (self.size, self.lines(*self.size))
        width, lines = self.size.width, self._drawn[1]
        segments = Text.assemble(lines[y]).render(self.app.console) if y < len(lines) else []
        # Textual would turn each colour into a grey, and red into one that cannot be read.
        segments = Segment.remove_color(segments) if self.app.no_color else segments
        return Strip(segments).adjust_cell_length(width).apply_style(self.rich_style)


def _looks(line: Text) -> object:
    return line.plain, line.style, line.spans


def fitted(text: Text, width: int, right: bool = False) -> Text:
    """A copy of exactly `width` cells."""
    text = Text.assemble(text)
    text.truncate(max(1, width), overflow="ellipsis")
    (text.pad_left if right else text.pad_right)(max(0, width - text.cell_len))
    return text
