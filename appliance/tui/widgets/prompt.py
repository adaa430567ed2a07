"""The last line: the keys that apply, a message, a question, or the filter being typed."""

from collections.abc import Callable, Sequence

from rich.text import Text
from textual import events

from appliance.tui.widgets.panel import Panel, fitted
from appliance.utils.text import as_launched, one_line

Hints = Sequence[tuple[str, str]]
Action = Callable[[], None]
_ALWAYS = (("?", "help"), ("q", "detach"))


def _nothing() -> None:
    pass


class Prompt(Panel):
    """While it asks, the app hands it every key. The focus would come too late for keys already on their way."""

    DEFAULT_CSS = "Prompt { height: 1; background: $panel; }"

    def __init__(self, hints: Callable[[], Hints]) -> None:
        super().__init__()
        self._hints = hints
        self._message: Text | None = None
        self._question: tuple[str, Callable[[], None]] | None = None
        self._typing: Callable[[str], None] | None = None
        self._typed = ""
        self._endings: tuple[Action, Action] = (_nothing, _nothing)

    @property
    def asking(self) -> bool:
        return bool(self._question or self._typing)

    @property
    def typing(self) -> bool:
        return bool(self._typing)

    def say(self, message: str, style: str = "bold") -> None:
        """Until the next key."""
        self._message = Text(f" {one_line(as_launched(message), 400)}", style) if message else None
        self.redraw()

    def confirm(self, question: str, action: Callable[[], None]) -> None:
        self._question = (question, action)
        self.redraw()

    def read(self, typing: Callable[[str], None], on_enter: Action = _nothing, on_escape: Action = _nothing) -> None:
        self._typing, self._typed, self._endings = typing, "", (on_enter, on_escape)
        self.redraw()

    def take(self, event: events.Key) -> None:
        if self._question:
            action = self._question[1]
            self.close()
            action() if event.key in ("y", "Y") else self.say("Nothing was done.")
        elif event.key == "enter":
            self.close()
            self._endings[0]()
        elif event.key == "escape":
            self._type("")
            self.close()
            self._endings[1]()
        elif event.key == "backspace":
            self._type(self._typed[:-1])
        elif event.is_printable:
            self._type(self._typed + (event.character or ""))

    def paste(self, text: str) -> None:
        if self._typing:
            self._type(self._typed + one_line(text))

    def lines(self, width: int, height: int) -> list[Text]:
        if self._question:
            question = Text(f" {one_line(self._question[0], 400)}")
            question.truncate(max(1, width - 9), overflow="ellipsis")
            return [fitted(Text(f"{question.plain} [y/n]", "bold reverse"), width)]
        if self._typing:
            return [Text.assemble(f" /{self._typed}", ("_", "bold"), ("   enter accepts, esc clears", "dim"))]
        if self._message:
            return [fitted(self._message, width)]
        hints = list(self._hints())
        while hints and sum(len(key) + len(what) + 3 for key, what in (*hints, *_ALWAYS)) > width:
            hints.pop()
        return [
            Text.assemble(
                *(part for key, what in (*hints, *_ALWAYS) for part in ((f" {key}", "bold cyan"), f" {what} "))
            )
        ]

    def _type(self, text: str) -> None:
        self._typed = text[:200]
        if self._typing:
            self._typing(self._typed)
        self.redraw()

    def close(self) -> None:
        self._question = self._typing = None
        self.redraw()
