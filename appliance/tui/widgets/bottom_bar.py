"""The last line of the screen, which shows key hints, a message, a question, or the filter being typed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.text import Text
from textual import events

from appliance.tui.widgets.panel import Panel, fit_width
from appliance.utils.text import one_line, with_launch_command

Hints = Sequence[tuple[str, str]]
"""Keys, each with a word or two on what it does. Those that come last are dropped first from a narrow screen."""
_Action = Callable[[], None]
_PERMANENT_HINTS = (("?", "help"), ("q", "detach"))
_MAX_TYPED_LENGTH = 200


def _do_nothing() -> None:
    pass


@dataclass(frozen=True)
class _Question:
    text: str
    on_yes: _Action


@dataclass
class _TextInput:
    on_change: Callable[[str], None]
    on_enter: _Action
    on_escape: _Action
    text: str = ""


class BottomBar(Panel):
    """The last line of the screen.

    While it asks a question or reads text, the app hands it every key. It does not take Textual's focus, because that
    would come too late for keys that are already on their way.
    """

    DEFAULT_CSS = "BottomBar { height: 1; background: $panel; }"

    def __init__(self, hints: Callable[[], Hints]) -> None:
        super().__init__()
        self._hints = hints
        self._message: Text | None = None
        self._question: _Question | None = None
        self._input: _TextInput | None = None

    @property
    def wants_keys(self) -> bool:
        return bool(self._question or self._input)

    @property
    def typing(self) -> bool:
        return bool(self._input)

    def show_message(self, message: str, style: str = "bold") -> None:
        """Show a message until the next key. An empty one brings the hints back."""
        self._message = Text(f" {one_line(with_launch_command(message), 400)}", style) if message else None
        self.redraw()

    def show_error(self, message: str) -> None:
        self.show_message(message, "bold red")

    def confirm(self, question: str, on_yes: _Action) -> None:
        """Ask a question. Any key but `y` answers no."""
        self._question = _Question(question, on_yes)
        self.redraw()

    def read_text(
        self, on_change: Callable[[str], None], on_enter: _Action = _do_nothing, on_escape: _Action = _do_nothing
    ) -> None:
        """Let the user type a line. `on_change` gets the whole text after each key."""
        self._input = _TextInput(on_change, on_enter, on_escape)
        self.redraw()

    def take_key(self, event: events.Key) -> None:
        if self._question:
            self._answer(self._question, event)
        elif self._input:
            self._edit(self._input, event)

    def paste(self, text: str) -> None:
        if self._input:
            self._set_text(self._input, self._input.text + one_line(text))

    def lines(self, width: int, height: int) -> list[Text]:
        if self._question:
            question = Text(f" {one_line(self._question.text, 400)}")
            question.truncate(max(1, width - 9), overflow="ellipsis")
            return [fit_width(Text(f"{question.plain} [y/n]", "bold reverse"), width)]
        if self._input:
            return [Text.assemble(f" /{self._input.text}", ("_", "bold"), ("   enter accepts, esc clears", "dim"))]
        if self._message:
            return [fit_width(self._message, width)]
        return [self._hint_line(width)]

    def _hint_line(self, width: int) -> Text:
        hints = list(self._hints())
        while hints and sum(len(key) + len(meaning) + 3 for key, meaning in (*hints, *_PERMANENT_HINTS)) > width:
            hints.pop()
        line = Text()
        for key, meaning in (*hints, *_PERMANENT_HINTS):
            line.append(f" {key}", "bold cyan")
            line.append(f" {meaning} ")
        return line

    def _answer(self, question: _Question, event: events.Key) -> None:
        self._stop_asking()
        if event.key in ("y", "Y"):
            question.on_yes()
        else:
            self.show_message("Nothing was done.")

    def _edit(self, text_input: _TextInput, event: events.Key) -> None:
        if event.key == "enter":
            self._stop_asking()
            text_input.on_enter()
        elif event.key == "escape":
            self._set_text(text_input, "")
            self._stop_asking()
            text_input.on_escape()
        elif event.key == "backspace":
            self._set_text(text_input, text_input.text[:-1])
        elif event.is_printable:
            self._set_text(text_input, text_input.text + (event.character or ""))

    def _set_text(self, text_input: _TextInput, text: str) -> None:
        text_input.text = text[:_MAX_TYPED_LENGTH]
        text_input.on_change(text_input.text)
        self.redraw()

    def _stop_asking(self) -> None:
        self._question = None
        self._input = None
        self.redraw()
