"""Wires the screens together."""

from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from appliance.store.reader import Reader
from appliance.tui.overview import Overview


class WatchApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Detach (the run goes on)"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def get_default_screen(self) -> Overview:
        return Overview(self._reader)
