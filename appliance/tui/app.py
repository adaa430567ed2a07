"""The Textual app of `appliance watch`. It holds the pages, routes the keys and refreshes once a second.

Number keys switch between tabs. Enter pushes a more detailed page onto a stack, and esc pops it.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.worker import Worker, WorkerState

from appliance.errors import ApplianceError
from appliance.store.damage import StoreError
from appliance.store.folder import RunFolder
from appliance.tui.colours import DARK, LIGHT
from appliance.tui.controls import RunControls
from appliance.tui.header import banner_lines, breadcrumb_line, status_line, tab_line
from appliance.tui.page import KeyCommand, Page
from appliance.tui.pages.alerts import AlertsPage
from appliance.tui.pages.help import HelpPage
from appliance.tui.pages.live import LivePage
from appliance.tui.pages.logs import LogsPage
from appliance.tui.pages.metrics import MetricsPage
from appliance.tui.pages.overview import OverviewPage
from appliance.tui.pages.palette import PalettePage
from appliance.tui.pages.run import RunPage
from appliance.tui.pages.runs import RunPickerPage
from appliance.tui.pages.setup import SetupPage
from appliance.tui.pages.steps import StepsPage
from appliance.tui.pages.system import SystemPage
from appliance.tui.pages.tasks import TasksPage
from appliance.tui.watched_run import WatchedRun
from appliance.tui.widgets.bottom_bar import BottomBar, Hints
from appliance.tui.widgets.panel import KeyMap, Panel

_TABS: dict[str, type[Page]] = {
    "1": OverviewPage,
    "2": StepsPage,
    "3": LivePage,
    "4": TasksPage,
    "5": SystemPage,
    "6": LogsPage,
    "7": MetricsPage,
    "8": RunPage,
    "0": SetupPage,
}
_TAB_ROW = 1


class WatchApp(App[None]):
    """The terminal UI of one run. Pages see it as a `PageHost`, and the run's controls as a `ControlHost`."""

    CSS = """
    #top { height: 2; background: $panel; }
    #banner { height: 0; }
    #pages { height: 1fr; }
    """
    AUTO_FOCUS = None
    # Textual's own palette takes over 100 ms to open.
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(self, folder: RunFolder, read_only: bool = False) -> None:
        super().__init__()
        self.animation_level = "none"
        self.ansi_theme_dark = DARK
        self.ansi_theme_light = LIGHT
        self.read_only = read_only
        self.watched = WatchedRun(folder)
        self.bottom_bar = BottomBar(self._hints)
        self._controls = RunControls(self)
        self._top = Panel(self._top_lines, name="top")
        self._banner = Panel(self._banner_lines, name="banner")
        self._pages = Container(id="pages")
        self._tabs: dict[type[Page], Page] = {}
        self._page_stack = [self._first_page()]

    @property
    def page(self) -> Page:
        """The page in front."""
        return self._page_stack[-1]

    def compose(self) -> ComposeResult:
        yield self._top
        yield self._banner
        with self._pages:
            yield self.page
        yield self.bottom_bar

    def on_mount(self) -> None:
        self.tick()
        self.set_interval(1, self.tick)
        # A full garbage collection would walk every imported module, and delay a key press.
        gc.freeze()

    def on_unmount(self) -> None:
        self.watched.store.close()

    def tick(self) -> None:
        """Read the run again and redraw. When set-up ends, the overview replaces a set-up page that nobody has used."""
        try:
            was_setting_up = self.watched.setting_up
            self.watched.read()
            setup_ended = was_setting_up and not self.watched.setting_up
            if setup_ended and isinstance(self.page, SetupPage) and self.page.untouched:
                self.open_tab(OverviewPage)
            self.page.load()
        except (StoreError, OSError) as error:
            self.bottom_bar.show_error(f"Cannot read the run: {error}")
        self._redraw()

    def open_tab(self, page_class: type[Page]) -> None:
        self._show_pages([self._tab(page_class)])

    def push_page(self, page: Page) -> None:
        below = self._page_stack[:-1] if self.page.IS_TRANSIENT else self._page_stack
        self._show_pages([*below, page])

    def pop_page(self) -> None:
        if len(self._page_stack) > 1:
            self._show_pages(self._page_stack[:-1])

    def on_key(self, event: events.Key) -> None:
        moves_under_filter = self.bottom_bar.typing and event.key in ("up", "down")
        if self.bottom_bar.wants_keys and not moves_under_filter:
            self._perform(partial(self.bottom_bar.take_key, event))
            return
        keys = {**self._global_keys(), **self.page.scroll_keys(), **self.page.keys()}
        if action := keys.get(event.key) or keys.get(event.character or ""):
            self._perform(action)

    def on_paste(self, event: events.Paste) -> None:
        self.bottom_bar.paste(event.text)

    def on_click(self, event: events.Click) -> None:
        """Open the tab that was clicked, which is the last one whose key stands before the pointer."""
        if event.screen_y != _TAB_ROW or len(self._page_stack) > 1 or self.bottom_bar.wants_keys:
            return
        tab_row = self._top_lines(self.size.width, 2)[_TAB_ROW].plain
        if keys := [character for character in tab_row[: event.screen_x + 2] if character in _TABS]:
            self._perform(partial(self.open_tab, _TABS[keys[-1]]))

    def on_worker_state_changed(self, event: Worker.StateChanged) -> None:
        if event.state == WorkerState.ERROR:
            self.bottom_bar.show_error(f"Cannot read the run: {event.worker.error}")

    def _commands(self) -> list[KeyCommand]:
        """The commands that work on every page, in the order of the palette."""
        tabs = [
            KeyCommand(key, f"Go to {page_class.label}", partial(self.open_tab, page_class))
            for key, page_class in _TABS.items()
        ]
        return [
            *tabs,
            *self._controls.commands(),
            KeyCommand("a", "Show the alerts", lambda: self.push_page(AlertsPage(self))),
            KeyCommand("r", "Open another run", lambda: self.push_page(RunPickerPage(self, "Runs", self._switch_run))),
            KeyCommand("T", "Switch between the light and dark themes", self.action_toggle_dark),
            KeyCommand("?", "Help", lambda: self.push_page(HelpPage(self))),
            KeyCommand("q", "Detach (the run goes on)", self.exit),
        ]

    def _global_keys(self) -> KeyMap:
        keys: dict[str, Callable[[], object]] = {command.key: command.action for command in self._commands()}
        keys["escape"] = self._clear_filter_or_go_back
        keys["ctrl+p"] = self._open_palette
        keys["/"] = lambda: self.bottom_bar.read_text(self.page.main.search)
        return keys

    def _hints(self) -> Hints:
        """The page's key hints, without those of the controls if the run cannot be steered."""
        if self.watched.run.pid and not self.read_only:
            return self.page.hints()
        control_keys = {command.key for command in self._controls.commands()}
        return [(key, meaning) for key, meaning in self.page.hints() if key not in control_keys]

    def _clear_filter_or_go_back(self) -> None:
        if self.page.main.is_filtered:
            self.page.main.clear_filter()
        else:
            self.pop_page()

    def _open_palette(self) -> None:
        palette = PalettePage(self, self._commands())
        self.push_page(palette)
        self.bottom_bar.read_text(palette.main.search, on_enter=palette.run_selected, on_escape=self.pop_page)

    def _switch_run(self, folder: RunFolder) -> None:
        previous = self.watched
        self.watched = WatchedRun(folder)
        self._tabs = {}
        self._show_pages([self._first_page()])
        self.call_after_refresh(previous.store.close)

    def _perform(self, action: Callable[[], object]) -> None:
        """Do what a key or a click asks for. An expected failure is shown in the bottom bar."""
        self.bottom_bar.show_message("")
        try:
            action()
        except (ApplianceError, StoreError, OSError) as error:
            self.bottom_bar.show_error(str(error))
        self._redraw()

    def _tab(self, page_class: type[Page]) -> Page:
        """The page of a tab. It is made once, so that it keeps its cursor and its filter."""
        if page_class not in self._tabs:
            self._tabs[page_class] = page_class(self)
        return self._tabs[page_class]

    def _first_page(self) -> Page:
        watched = self.watched
        if watched.setting_up and (watched.run.pid or not watched.steps):
            return self._tab(SetupPage)
        return self._tab(OverviewPage)

    def _show_pages(self, stack: list[Page]) -> None:
        """Replace the stack of pages. The new front page loads first, so that nothing changes if that fails."""
        stack[-1].load()
        self._page_stack = stack
        with self.batch_update():
            for page in list(self._pages.children):
                page.display = page is self.page
                if page not in stack and page not in self._tabs.values():
                    page.remove()
            if self.page.parent is None:
                self._pages.mount(self.page)

    def _redraw(self) -> None:
        height = len(self._banner_lines(self.size.width, 0))
        if height != self._banner.size.height:
            self._banner.styles.height = height
        for panel in (self._top, self._banner, self.bottom_bar):
            panel.redraw()

    def _banner_lines(self, width: int, _height: int) -> list[Text]:
        return banner_lines(self.watched, width) if len(self._page_stack) == 1 else []

    def _top_lines(self, width: int, _height: int) -> list[Text]:
        if len(self._page_stack) > 1:
            location = breadcrumb_line([page.label for page in self._page_stack], width)
        else:
            tabs = [(key, page_class.label) for key, page_class in _TABS.items()]
            location = tab_line(tabs, self.page.label, width)
        return [status_line(self.watched, self.read_only, width), location]
