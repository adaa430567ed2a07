"""The page on which the user picks a run."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from textual.app import ComposeResult

from appliance.errors import UserError
from appliance.store.folder import RunFolder, all_runs
from appliance.store.reader import Reader
from appliance.store.views import RunView
from appliance.tui.formatting import local_time
from appliance.tui.page import Page, PageHost
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Column, Table, TableSpec

_RUN_TABLE = TableSpec[RunView](
    columns=[
        Column("run", 30, grow=1),
        Column("state", 8),
        Column("step", 11, right=True),
        Column("started", 15),
        Column("", 2, grow=2),
    ],
    cells=lambda run: [
        run.name,
        run.state,
        f"{run.step}/{run.total_steps}",
        local_time(run.created),
        run.error or run.activity,
    ],
    key=lambda run: run.folder,
    search_text=lambda run: f"{run.name} {run.state}",
    is_failure=lambda run: run.state == "failed",
)


def _readable_runs() -> list[RunView]:
    runs = []
    for folder in all_runs():
        with suppress(UserError), Reader(folder) as reader:
            runs.append(reader.run())
    return runs


class RunPickerPage(Page):
    """A list of the runs in the state folder. Enter passes the selected one to `on_pick`."""

    HINTS = (("enter", "choose"), ("/", "filter"), ("esc", "back"))
    IS_TRANSIENT = True

    def __init__(self, host: PageHost, title: str, on_pick: Callable[[RunFolder], None]) -> None:
        super().__init__(host)
        self.label = title
        self._after_pick = on_pick
        self._table = self.main = Table(title, _RUN_TABLE, "Reading…")

    def compose(self) -> ComposeResult:
        yield self._table

    def on_mount(self) -> None:
        self.read_in_background(_readable_runs, self._show_runs)

    def keys(self) -> KeyMap:
        return {"enter": self._pick_selected}

    def _show_runs(self, runs: list[RunView]) -> None:
        self._table.empty_text = "There is no run in the state folder."
        self._table.show(runs)

    def _pick_selected(self) -> None:
        if run := self._table.selected:
            self._after_pick(RunFolder(Path(run.folder)))
