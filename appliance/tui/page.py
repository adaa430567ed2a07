"""The base class of all pages, and the protocol through which a page reaches the app."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from textual.widget import Widget

from appliance.tui.watched_run import WatchedRun
from appliance.tui.widgets.bottom_bar import BottomBar, Hints
from appliance.tui.widgets.pager import Pager
from appliance.tui.widgets.panel import ALL_THE_WAY, KeyMap
from appliance.tui.widgets.table import Table

_T = TypeVar("_T")
_STEP_CURSOR_MOVES = {
    "left": -1,
    "h": -1,
    "right": 1,
    "l": 1,
    "shift+left": -10,
    "H": -10,
    "shift+right": 10,
    "L": 10,
    "f": ALL_THE_WAY,
}


@dataclass(frozen=True)
class KeyCommand:
    """A command that works on every page, with its key and its name in the palette."""

    key: str
    name: str
    action: Callable[[], None]


class PageHost(Protocol):
    """What a page needs of the app. The app imports the pages, so they cannot import it."""

    watched: WatchedRun
    bottom_bar: BottomBar

    def open_tab(self, page_class: type["Page"]) -> None:
        """Show a tab, and close every page that was pushed."""

    def push_page(self, page: "Page") -> None:
        """Show `page` in front of the current one, or in its place if that one is transient."""

    def pop_page(self) -> None:
        """Go back to the page below, if there is one."""


class Page(Widget):
    """One screen of the TUI. It is mounted once, and `load` is called each second while it is in front."""

    DEFAULT_CSS = "Page { height: 1fr; layout: vertical; }"
    HINTS: ClassVar[Hints] = ()
    IS_TRANSIENT: ClassVar[bool] = False
    """Whether the next page that is pushed replaces this one, so that esc does not come back to it."""
    label = ""
    """The page's name in the tabs and the breadcrumbs."""
    main: Table[Any] | Pager
    """The widget that the keys for scrolling and filtering act on."""

    def __init__(self, host: PageHost) -> None:
        super().__init__()
        self.host = host
        self.watched = host.watched
        self.store = host.watched.store
        self._reading_in_background = False

    def load(self) -> None:
        """Read the store and show it, without moving the user's cursor or scroll position."""

    def keys(self) -> KeyMap:
        """This page's own keys, which take precedence over all others."""
        return {}

    def hints(self) -> Hints:
        """The keys that the bottom bar lists."""
        return self.HINTS

    def selected_episode(self) -> int | None:
        """The id of the episode that `X` would cancel."""
        return None

    def selected_task(self) -> str | None:
        """The id of the task that `E` would exclude."""
        return None

    def scroll_keys(self) -> KeyMap:
        """The keys that move through the main widget."""
        page_rows = max(1, self.main.size.height - 2)
        moves = {
            ("j", "down"): 1,
            ("k", "up"): -1,
            ("pagedown", "space"): page_rows,
            ("pageup",): -page_rows,
            ("g", "home"): -ALL_THE_WAY,
            ("G", "end"): ALL_THE_WAY,
        }
        keys = {key: partial(self.main.move, rows) for names, rows in moves.items() for key in names}
        return {**keys, **self.main.keys()}

    def step_cursor_keys(self) -> KeyMap:
        """The keys that move the step cursor, for the pages that follow it."""

        def move(steps: int) -> None:
            self.watched.move_cursor(steps)
            self.load()

        return {key: partial(move, steps) for key, steps in _STEP_CURSOR_MOVES.items()}

    def read_in_background(self, read: Callable[[], _T], show: Callable[[_T], None]) -> None:
        """Call `read` in a thread, so that it delays no key press, and pass its result to `show`.

        Nothing happens while an earlier call is under way. The result is dropped if another run has been opened since.
        """

        async def read_and_show() -> None:
            try:
                result = await asyncio.to_thread(read)
            finally:
                self._reading_in_background = False
            if self.watched is self.host.watched:
                show(result)

        if not self._reading_in_background:
            self._reading_in_background = True
            self.app.run_worker(read_and_show(), group="reading", exit_on_error=False)
