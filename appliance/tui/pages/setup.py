"""The page of the run's set-up steps."""

import time

from rich.text import Text
from textual.app import ComposeResult

from appliance.store.describe import format_duration
from appliance.store.views import SetupView
from appliance.tui.formatting import short_size
from appliance.tui.page import Page, PageHost
from appliance.tui.pages.logs import log_tails
from appliance.tui.widgets.pager import Line, Pager
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Cells, Column, Table, TableSpec

_COLUMNS = [
    Column("", 1),
    Column("step", 36, grow=1),
    Column("time", 6, right=True),
    Column("progress", 28, grow=2),
]
_SIGNS = {"done": ("✓", "green"), "running": ("▶", "yellow"), "background": ("▷", "yellow"), "waiting": ("·", "dim")}
_FAILED_SIGN = ("✗", "red")
_BAR_WIDTH = 10


def _progress_text(step: SetupView) -> str:
    if not step.total:
        return step.detail
    bar = ("█" * (_BAR_WIDTH * step.done // step.total)).ljust(_BAR_WIDTH, "░")
    return f"{bar} {short_size(step.done)}/{short_size(step.total)} {step.detail}"


class SetupPage(Page):
    """Each set-up step with its progress, above the log of the selected one."""

    DEFAULT_CSS = "SetupPage Table { max-height: 70%; }"
    HINTS = (("↑↓", "step"), ("J K", "scroll the log"), ("1", "overview"), ("S", "stop"))
    label = "Set-up"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self.untouched = True
        """Whether the user has left the cursor alone. It then follows the step under way."""
        self._tails = log_tails(self.watched.folder)
        spec = TableSpec[SetupView](
            columns=_COLUMNS, cells=self._cells, key=lambda step: step.name, search_text=lambda step: step.title
        )
        self._table = self.main = Table("Set-up", spec, "The run has not begun.", on_move=self._show_selected_step)
        self._log = Pager("Log")
        self._log.following = True

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._log

    def load(self) -> None:
        steps = self.watched.setup
        self._table.styles.height = max(1, len(steps)) + 3  # With the border and the columns' titles.
        self._table.show(steps)
        if self.untouched and steps:
            current = next((step for step in steps if step.state != "done"), steps[-1])
            self._table.select(current.name)
        if step := self._table.selected:
            placeholder = "It logged nothing." if step.state == "done" else "Nothing yet."
            self._log.set_titles(f"Log: {step.title}")
            self._log.show(self._log_lines(step) or [(placeholder, "dim")])

    def keys(self) -> KeyMap:
        return {"J": lambda: self._log.move(5), "K": lambda: self._log.move(-5)}

    def _show_selected_step(self) -> None:
        self.untouched = False
        self._log.following = True
        self.load()

    def _log_lines(self, step: SetupView) -> list[Line]:
        """The lines that a step has logged.

        The step that starts the trainer has the trainer's log. Any other has the part of the supervisor's log from
        its own title to the next step's.
        """
        tail = self._tails["trainer" if step.name == "trainer" else "supervisor"]
        tail.read(may_drop_old=self._log.following)
        if not step.started:
            return []
        if step.name == "trainer":
            return list(tail.lines)
        all_titles = tuple(f" INFO {other.title}" for other in self.watched.setup)
        title_lines = {index: text for index, (text, _) in enumerate(tail.lines) if text.endswith(all_titles)}
        start = max((index for index, text in title_lines.items() if text.endswith(f" INFO {step.title}")), default=-1)
        end = min((index for index in title_lines if index > start), default=len(tail.lines))
        lines: list[Line] = list(tail.lines[start + 1 : end])
        if step.detail:
            lines.append((step.detail, "dim"))
        return lines

    def _cells(self, step: SetupView) -> Cells:
        run = self.watched.run
        is_under_way = step.state in ("running", "background") and run.pid
        sign = _SIGNS[step.state] if is_under_way or step.state in ("done", "waiting") else _FAILED_SIGN
        end = time.time() if is_under_way else step.ended or run.ended
        return [
            Text(*sign),
            step.title,
            format_duration(end - step.started) if step.started and end else "",
            _progress_text(step) if is_under_way else "",
        ]
