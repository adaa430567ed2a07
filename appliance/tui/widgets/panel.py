"""The base of all widgets: a box whose lines come from a function of its size."""

from collections.abc import Callable, Mapping, Sequence

from rich.segment import Segment
from rich.text import Text
from textual.content import Content
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from appliance.utils.text import printable

DrawLines = Callable[[int, int], Sequence[Text]]
"""Returns the lines for a width and a height."""
KeyMap = Mapping[str, Callable[[], object]]
"""What each key does, by the key's name or character."""
ALL_THE_WAY = 10**9
"""A distance that takes any cursor to the end."""


class Panel(Widget):
    """A widget that shows the lines of `draw`, or of a subclass's `lines`. With a title, it has a border."""

    DEFAULT_CSS = """
    Panel { height: 1fr; }
    Panel.boxed {
        border: round $foreground 35%;
        border-title-color: $foreground;
        border-title-style: bold;
        border-subtitle-color: $foreground 70%;
    }
    """

    def __init__(self, draw: DrawLines | None = None, title: str = "", name: str | None = None) -> None:
        super().__init__(id=name, classes="boxed" if title else "")
        self._draw = draw
        self._drawn_size: Size | None = None
        self._drawn_lines: Sequence[Text] = []
        self._titles = ("", "")
        self.set_titles(title)

    def set_titles(self, title: str | None = None, subtitle: str | None = None) -> None:
        """Change the border's title, its subtitle or both. They may be untrusted text."""
        old_title, old_subtitle = self._titles
        title = old_title if title is None else title
        subtitle = old_subtitle if subtitle is None else subtitle
        if (title, subtitle) != self._titles:
            self._titles = (title, subtitle)
            self.border_title = _safe_title(title)
            self.border_subtitle = _safe_title(subtitle)

    def lines(self, width: int, height: int) -> Sequence[Text]:
        return self._draw(width, height) if self._draw else []

    def redraw(self) -> None:
        """Compute the lines again. If they are the same as before, nothing is sent to the terminal."""
        if not self.size:
            self._drawn_size = None
            self._drawn_lines = []
            self.refresh()
            return
        lines = self.lines(*self.size)
        if self._drawn_size != self.size or _appearance(lines) != _appearance(self._drawn_lines):
            self._drawn_size = self.size
            self._drawn_lines = lines
            self.refresh()

    def render_line(self, y: int) -> Strip:
        if self._drawn_size != self.size:
            self._drawn_lines = self.lines(*self.size)
            self._drawn_size = self.size
        lines = self._drawn_lines
        segments = Text.assemble(lines[y]).render(self.app.console) if y < len(lines) else []
        if self.app.no_color:
            # Textual would turn each colour into a grey, and red into one that cannot be read.
            segments = Segment.remove_color(segments)
        return Strip(segments).adjust_cell_length(self.size.width).apply_style(self.rich_style)


def _safe_title(text: str) -> Content:
    return Content(printable(text, 200).replace("\n", " ").expandtabs(1))


def _appearance(lines: Sequence[Text]) -> list[object]:
    """A value that is equal for lines that look the same. `Text` itself does not compare its base style."""
    return [(line.plain, line.style, line.spans) for line in lines]


def fit_width(text: Text, width: int, align_right: bool = False) -> Text:
    """A copy of `text` that is cut or padded to exactly `width` cells."""
    text = Text.assemble(text)
    text.truncate(max(1, width), overflow="ellipsis")
    padding = max(0, width - text.cell_len)
    if align_right:
        text.pad_left(padding)
    else:
        text.pad_right(padding)
    return text
