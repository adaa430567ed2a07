"""The last line: the keys that apply, a message, a question, or the filter being typed."""

from collections.abc import Callable, Sequence

from rich.text import Text
from textual import events

from appliance.text import as_launched, one_line
from appliance.tui.widgets.panel import Panel, fitted

Hints = Sequence[tuple[str, str]]
_ALWAYS = (("?", "help"), ("q", "detach"))


class Prompt(Panel):
    """It has the focus only while it asks, and then takes every key."""

    DEFAULT_CSS = "Prompt { height: 1; background: $panel; }"
    can_focus = True

    def __init__(self, hints: Callable[[], Hints]) -> None:
        super().__init__()
        self._hints = hints
        self._message: Text | None = None
        self._question: tuple[str, Callable[[], None]] | None = None
        self._typing: Callable[[str], None] | None = None
        self._typed = ""

    def allow_focus(self) -> bool:
        return bool(self._question or self._typing)

    def say(self, message: str, style: str = "bold") -> None:
        """Until the next key."""
        self._message = Text(f" {one_line(as_launched(message), 400)}", style) if message else None
        self.redraw()

    def confirm(self, question: str, action: Callable[[], None]) -> None:
        self._question = (question, action)
        self._take_keys()

    def read(self, typing: Callable[[str], None]) -> None:
        self._typing, self._typed = typing, ""
        self._take_keys()

    def on_key(self, event: events.Key) -> None:
        event.stop()
        event.prevent_default()
        if self._question:
            action = self._question[1]
            self._done()
            action() if event.key in ("y", "Y") else self.say("Nothing was done.")
        elif event.key == "enter":
            self._done()
        elif event.key == "escape":
            self._type("")
            self._done()
        elif event.key == "backspace":
            self._type(self._typed[:-1])
        elif event.is_printable:
            self._type(self._typed + (event.character or ""))

    def on_paste(self, event: events.Paste) -> None:
        self._type(self._typed + one_line(event.text))

    def on_blur(self) -> None:
        self._question = self._typing = None
        self.redraw()

    def lines(self, width: int, height: int) -> list[Text]:
        if self._question:
            question = Text(f" {one_line(self._question[0], 400)}")
            question.truncate(max(1, width - 9), overflow="ellipsis")
            return [fitted(Text(f"{question.plain} [y/n]", "bold reverse"), width)]
        if self._typing:
            return [Text.assemble(f" /{self._typed}", ("_", "bold"), ("   enter keeps it, esc clears it", "dim"))]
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

    def _take_keys(self) -> None:
        self.screen.set_focus(self)
        self.redraw()

    def _done(self) -> None:
        self._question = self._typing = None
        self.screen.set_focus(None)
        self.redraw()
