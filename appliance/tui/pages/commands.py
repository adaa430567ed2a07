"""The command palette: type to narrow it, and enter runs the command on the page that it was opened from."""

from collections.abc import Callable, Sequence

from textual.app import ComposeResult

from appliance.tui.page import Keys, Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.table import Column, Rows, Table

Command = tuple[str, str, Callable[[], None]]
"""Its key, its name, and what it does."""
_COMMANDS = Rows[Command](
    [Column("key", 3), Column("command", 40, grow=1)], lambda each: each[:2], lambda each: each[0], lambda each: each[1]
)


class Commands(Page):
    HINTS = (("enter", "run"), ("/", "filter"), ("esc", "back"))
    crumb = "Commands"

    def __init__(self, watched: WatchedRun, commands: Sequence[Command]) -> None:
        super().__init__(watched)
        self._table = self.main = Table("Commands", _COMMANDS, "")
        self._table.show(commands)

    def compose(self) -> ComposeResult:
        yield self._table

    def keys(self) -> Keys:
        return {"enter": self.run_selected}

    def run_selected(self) -> None:
        if command := self._table.selected:
            self.ui.leave()
            command[2]()
