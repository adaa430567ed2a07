"""The command palette."""

from collections.abc import Sequence

from textual.app import ComposeResult

from appliance.tui.page import KeyCommand, Page, PageHost
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Column, Table, TableSpec

_COMMAND_TABLE = TableSpec[KeyCommand](
    columns=[Column("key", 3), Column("command", 40, grow=1)],
    cells=lambda command: [command.key, command.name],
    key=lambda command: command.key,
    search_text=lambda command: command.name,
)


class PalettePage(Page):
    """A list of commands that typing narrows. Enter runs one on the page that the palette was opened from."""

    HINTS = (("enter", "run"), ("/", "filter"), ("esc", "back"))
    IS_TRANSIENT = True
    label = "Commands"

    def __init__(self, host: PageHost, commands: Sequence[KeyCommand]) -> None:
        super().__init__(host)
        self._table = self.main = Table("Commands", _COMMAND_TABLE, empty_text="")
        self._table.show(commands)

    def compose(self) -> ComposeResult:
        yield self._table

    def keys(self) -> KeyMap:
        return {"enter": self.run_selected}

    def run_selected(self) -> None:
        if command := self._table.selected:
            self.host.pop_page()
            command.action()
