"""Wires the pages together: tabs side by side, and a trail of pages that enter goes down and esc comes up."""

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
from appliance.tui.controls import Controls
from appliance.tui.header import banner_lines, crumb_line, status_line, tab_line
from appliance.tui.page import Keys, Page
from appliance.tui.pages.alerts import Alerts
from appliance.tui.pages.commands import Command, Commands
from appliance.tui.pages.help import Help
from appliance.tui.pages.live import Live
from appliance.tui.pages.logs import Logs
from appliance.tui.pages.metrics import Metrics
from appliance.tui.pages.overview import Overview
from appliance.tui.pages.run import Run
from appliance.tui.pages.runs import Runs
from appliance.tui.pages.setup import Setup
from appliance.tui.pages.steps import Steps
from appliance.tui.pages.system import System
from appliance.tui.pages.tasks import Tasks
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.panel import Panel
from appliance.tui.widgets.prompt import Hints, Prompt

_TABS: dict[str, type[Page]] = dict(
    zip("123456780", (Overview, Steps, Live, Tasks, System, Logs, Metrics, Run, Setup), strict=True)
)


class WatchApp(App[None]):
    CSS = "#top { height: 2; background: $panel; } #banner { height: 0; } #pages { height: 1fr; }"
    AUTO_FOCUS = None
    # Textual's own palette takes over 100 ms to open.
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(self, folder: RunFolder, read_only: bool = False) -> None:
        super().__init__()
        self.animation_level = "none"
        self.ansi_theme_dark, self.ansi_theme_light = DARK, LIGHT
        self.read_only = read_only
        self.watched = WatchedRun(folder)
        self.prompt = Prompt(self._hints)
        self._top = Panel(self._top_lines, name="top")
        self._banner = Panel(self._banner_lines, name="banner")
        self._pages = Container(id="pages")
        self._tabs: dict[type[Page], Page] = {}
        self._trail = [self._first_page()]

    @property
    def page(self) -> Page:
        return self._trail[-1]

    def compose(self) -> ComposeResult:
        yield from (self._top, self._banner)
        with self._pages:
            yield self.page
        yield self.prompt

    def on_mount(self) -> None:
        self.tick()
        self.set_interval(1, self.tick)
        # A full collection would go through every imported module, and hold up a key.
        gc.freeze()

    def on_unmount(self) -> None:
        self.watched.store.close()

    def tick(self) -> None:
        try:
            was_setting_up = self.watched.setting_up
            self.watched.read()
            if was_setting_up and not self.watched.setting_up and isinstance(self.page, Setup) and self.page.untouched:
                self.open_tab(Overview)
            self.page.load()
        except (StoreError, OSError) as error:
            self.prompt.say(f"Cannot read the run: {error}", "bold red")
        self._redraw()

    def open_tab(self, kind: type[Page]) -> None:
        if kind not in self._tabs:
            self._tabs[kind] = kind(self.watched)
        self._go([self._tabs[kind]])

    def open(self, page: Page) -> None:
        """In front of the current page, unless that is only a look aside."""
        self._go([*self._trail[: -1 if isinstance(self.page, Help | Alerts | Runs | Commands) else None], page])

    def back(self) -> None:
        if self.page.main.narrowed:
            self.page.main.widen()
        else:
            self.leave()

    def leave(self) -> None:
        if len(self._trail) > 1:
            self._go(self._trail[:-1])

    def switch_to(self, folder: RunFolder) -> None:
        before, self.watched, self._tabs = self.watched, WatchedRun(folder), {}
        self._go([self._first_page()])
        self.call_after_refresh(before.store.close)

    def on_key(self, event: events.Key) -> None:
        if self.prompt.asking and not (self.prompt.typing and event.key in ("up", "down")):
            self._act(partial(self.prompt.take, event))
            return
        keys = {**self._keys(), **self.page.moving_keys(), **self.page.keys()}
        if action := keys.get(event.key) or keys.get(event.character or ""):
            self._act(action)

    def on_paste(self, event: events.Paste) -> None:
        self.prompt.paste(event.text)

    def on_click(self, event: events.Click) -> None:
        if event.screen_y == 1 and len(self._trail) == 1 and not self.prompt.asking:
            before = self._top_lines(self.size.width, 2)[1].plain[: event.screen_x + 2]
            if keys := [each for each in before if each in _TABS]:
                self._act(partial(self.open_tab, _TABS[keys[-1]]))

    def on_worker_state_changed(self, event: Worker.StateChanged) -> None:
        if event.state == WorkerState.ERROR:
            self.prompt.say(f"Cannot read the run: {event.worker.error}", "bold red")

    def _palette(self) -> None:
        self.open(palette := Commands(self.watched, self._commands()))
        self.prompt.read(palette.main.search, palette.run_selected, self.leave)

    def _commands(self) -> list[Command]:
        return [
            *((key, f"Go to {kind.crumb}", partial(self.open_tab, kind)) for key, kind in _TABS.items()),
            *Controls(self).all(),
            ("a", "Show the alerts", lambda: self.open(Alerts(self.watched))),
            ("r", "Open another run", lambda: self.open(Runs(self.watched, "Runs", self.switch_to))),
            ("T", "Switch between the light and dark themes", self.action_toggle_dark),
            ("?", "Help", lambda: self.open(Help(self.watched))),
            ("q", "Detach (the run goes on)", self.exit),
        ]

    def _hints(self) -> Hints:
        useless = [key for key, _, _ in Controls(self).all()] if self.read_only or not self.watched.run.pid else []
        return [hint for hint in self.page.hints() if hint[0] not in useless]

    def _keys(self) -> Keys:
        keys: dict[str, Callable[[], object]] = {key: action for key, _, action in self._commands()}
        return keys | {
            "escape": self.back,
            "ctrl+p": self._palette,
            "/": lambda: self.prompt.read(self.page.main.search),
        }

    def _act(self, action: Callable[[], object]) -> None:
        self.prompt.say("")
        try:
            action()
        except (ApplianceError, StoreError, OSError) as error:
            self.prompt.say(str(error), "bold red")
        self._redraw()

    def _first_page(self) -> Page:
        watched = self.watched
        kind = Setup if watched.setting_up and (watched.run.pid or not watched.steps) else Overview
        return self._tabs.setdefault(kind, kind(watched))

    def _go(self, trail: list[Page]) -> None:
        trail[-1].load()
        self._trail = trail
        with self.batch_update():
            for page in list(self._pages.children):
                page.display = page is self.page
                if page not in trail and page not in self._tabs.values():
                    page.remove()
            if self.page.parent is None:
                self._pages.mount(self.page)

    def _redraw(self) -> None:
        height = len(self._banner_lines(self.size.width, 0))
        if height != self._banner.size.height:
            self._banner.styles.height = height
        for panel in (self._top, self._banner, self.prompt):
            panel.redraw()

    def _banner_lines(self, width: int, _height: int) -> list[Text]:
        return banner_lines(self.watched, width) if len(self._trail) == 1 else []

    def _top_lines(self, width: int, _height: int) -> list[Text]:
        if len(self._trail) > 1:
            place = crumb_line([page.crumb for page in self._trail], width)
        else:
            place = tab_line([(key, kind.crumb) for key, kind in _TABS.items()], self.page.crumb, width)
        return [status_line(self.watched, self.read_only, width), place]
