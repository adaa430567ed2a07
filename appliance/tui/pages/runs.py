"""The run picker."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from textual.app import ComposeResult

from appliance.errors import UserError
from appliance.store.folder import RunFolder, all_runs
from appliance.store.reader import Reader
from appliance.store.views import RunView
from appliance.tui.formatting import clock
from appliance.tui.page import Keys, Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.table import Column, Rows, Table

_RUNS = Rows[RunView](
    [
        Column("run", 30, grow=1),
        Column("state", 8),
        Column("step", 11, right=True),
        Column("started", 15),
        Column("", 2, grow=2),
    ],
    lambda run: [run.name, run.state, f"{run.step}/{run.total_steps}", clock(run.created), run.error or run.activity],
    lambda run: run.folder,
    lambda run: f"{run.name} {run.state}",
    lambda run: run.state == "failed",
)


def _read() -> list[RunView]:
    found = []
    for folder in all_runs():
        with suppress(UserError), Reader(folder) as reader:
            found.append(reader.run())
    return found


class Runs(Page):
    HINTS = (("enter", "choose"), ("/", "filter"), ("esc", "back"))

    def __init__(self, watched: WatchedRun, title: str, choose: Callable[[RunFolder], None]) -> None:
        super().__init__(watched)
        self.crumb, self._choose = title, choose
        self._table = self.main = Table(title, _RUNS, "Reading…")

    def compose(self) -> ComposeResult:
        yield self._table

    def on_mount(self) -> None:
        def show(runs: list[RunView]) -> None:
            self._table.empty = "There is no run in the state folder."
            self._table.show(runs)

        self.in_background(_read, show)

    def keys(self) -> Keys:
        run = self._table.selected
        return {"enter": lambda: run and self._choose(RunFolder(Path(run.folder)))}
