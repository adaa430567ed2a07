"""Each set-up step with its progress, and the log of the one under the cursor."""

import time

from rich.text import Text
from textual.app import ComposeResult

from appliance.store.describe import duration
from appliance.store.views import SetupView
from appliance.tui.formatting import size
from appliance.tui.page import Keys, Page
from appliance.tui.pages.logs import Tail
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Line, Pager
from appliance.tui.widgets.table import Cells, Column, Rows, Table

_MARKS = {"done": ("✓", "green"), "running": ("▶", "yellow"), "background": ("▷", "yellow"), "waiting": ("·", "dim")}


class Setup(Page):
    DEFAULT_CSS = "Setup Table { max-height: 70%; }"
    HINTS = (("↑↓", "step"), ("J K", "scroll the log"), ("1", "overview"), ("S", "stop"))
    crumb = "Set-up"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self.untouched = True
        """The cursor then keeps to the step under way, and the overview takes over at the end."""
        self._tails = {name: Tail(watched.folder.log(name)) for name in ("supervisor", "trainer")}
        columns = [
            Column("", 1),
            Column("step", 36, grow=1),
            Column("time", 6, right=True),
            Column("progress", 28, grow=2),
        ]
        rows = Rows[SetupView](columns, self._cells, lambda step: step.name, lambda step: step.title)
        self._table = self.main = Table("Set-up", rows, "The run has not begun.", self._moved)
        self._log = Pager("Log")
        self._log.following = True

    def compose(self) -> ComposeResult:
        yield from (self._table, self._log)

    def load(self) -> None:
        steps = self.watched.setup
        self._table.styles.height = max(1, len(steps)) + 3
        self._table.show(steps)
        if self.untouched and steps:
            self._table.select(next((step for step in steps if step.state != "done"), steps[-1]).name)
        if step := self._table.selected:
            self._log.entitle(f"Log: {step.title}")
            self._log.show(
                self._lines(step) or [("Nothing yet." if step.state != "done" else "It logged nothing.", "dim")]
            )

    def keys(self) -> Keys:
        return {"J": lambda: self._log.move(5), "K": lambda: self._log.move(-5)}

    def _moved(self) -> None:
        self.untouched, self._log.following = False, True
        self.load()

    def _lines(self, step: SetupView) -> list[Line]:
        """In the supervisor's log, a step's lines follow its title."""
        tail = self._tails["trainer" if step.name == "trainer" else "supervisor"]
        tail.read(self._log.following)
        if not step.started or step.name == "trainer":
            return list(tail.lines) if step.started else []
        titles = tuple(f" INFO {each.title}" for each in self.watched.setup)
        starts = [at for at, (line, _) in enumerate(tail.lines) if line.endswith(titles)]
        start = max((at for at in starts if tail.lines[at][0].endswith(f" INFO {step.title}")), default=-1)
        end = min((at for at in starts if at > start), default=len(tail.lines))
        return [*tail.lines[start + 1 : end], *[(step.detail, "dim")] * bool(step.detail)]

    def _cells(self, step: SetupView) -> Cells:
        going = step.state in ("running", "background") and self.watched.run.pid
        sign = _MARKS[step.state] if going or step.state in ("done", "waiting") else ("✗", "red")
        end = time.time() if going else step.ended or self.watched.run.ended
        bar = ("█" * (10 * step.done // step.total)).ljust(10, "░") if step.total else ""
        progress = f"{bar} {size(step.done)}/{size(step.total)} {step.detail}" if bar else step.detail
        return [
            Text(*sign),
            step.title,
            duration(end - step.started) if step.started and end else "",
            progress * bool(going),
        ]
