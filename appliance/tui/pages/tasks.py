"""Each task's history, and why some are set aside."""

import time
from collections import Counter

from rich.text import Text
from textual.app import ComposeResult

from appliance.store.browser import Browser, TaskHistory
from appliance.tui.formatting import number, trend
from appliance.tui.page import Keys, Page
from appliance.tui.pages.group import Group
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Pager, lines_of
from appliance.tui.widgets.table import Column, Rows, Table

_REREAD_SECONDS = 10
_STYLES = {"set aside": "magenta", "excluded": "magenta", "regressed": "red", "newly solved": "green"}


def _verdict(task: TaskHistory) -> str:
    means = [mean for _, _, mean in task.visits]
    if task.reason or not means:
        return "excluded" if task.excluded else "set aside" if task.reason else "not scored"
    if len(means) == 1 and means[0] in (0, 1):
        return "all passed" if means[0] else "none passed"
    if max(means) == 0 or min(means) >= 1:
        return "never solved" if max(means) == 0 else "always solved"
    if len(means) > 1 and (means[-1] == 0 or max(means[:-1]) == 0):
        return "regressed" if means[-1] == 0 else "newly solved"
    return "sometimes"


_TASKS = Rows[TaskHistory](
    [
        *(Column("task", 24, grow=2), Column("split", 8), Column("state", 13), Column("visits", 6, right=True)),
        *(Column("last", 4, right=True), Column("history", 12), Column("reason", 10, grow=3, least=100)),
    ],
    lambda task: [
        *(task.id, "held-out" if task.held_out else "train", Text(_verdict(task), _STYLES.get(_verdict(task), ""))),
        *(str(len(task.visits)), number(task.visits[-1][2] if task.visits else None, ".2f")),
        *(trend([mean for _, _, mean in task.visits[-12:]], 0, 1), task.reason),
    ],
    lambda task: task.id,
    lambda task: f"{task.id} {_verdict(task)} {'held-out' * task.held_out} {task.reason}",
    lambda task: _verdict(task) in ("never solved", "none passed", "regressed", "set aside", "excluded"),
)


class Tasks(Page):
    DEFAULT_CSS = "Tasks Pager { height: 6; }"
    HINTS = (("enter", "last group"), ("E", "exclude or take back"), ("/", "filter"), ("!", "only trouble"))
    crumb = "Tasks"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._read: tuple[object, float] = (None, 0)
        self._table = self.main = Table("Tasks", _TASKS, "Reading…", self._describe)
        self._detail = Pager("Task")

    def compose(self) -> ComposeResult:
        yield from (self._table, self._detail)

    def load(self) -> None:
        def read() -> list[TaskHistory]:
            with Browser(self.watched.folder) as store:
                return store.task_histories()

        def show(tasks: list[TaskHistory]) -> None:
            self._read, self._table.empty = (
                (known, time.monotonic()),
                "A task is listed once a step has used it, or it is set aside.",
            )
            counts = Counter(map(_verdict, tasks)).most_common()
            self._table.entitle(", ".join(f"{count} {verdict}" for verdict, count in counts) or "Tasks")
            self._table.show(tasks)
            self._describe()

        aside = self.store.set_aside_counts()
        known = (aside, len(self.watched.evals), self.watched.edition)
        before, when = self._read
        urgent = not isinstance(before, tuple) or before[0] != aside
        if known != before and (urgent or time.monotonic() - when > _REREAD_SECONDS):
            self.in_background(read, show)

    def keys(self) -> Keys:
        task = self._table.selected
        return {"enter": lambda: self.ui.open(Group(self.watched, task.visits[-1][1]))} if task and task.visits else {}

    def task_in_view(self) -> str | None:
        return self._table.selected.id if self._table.selected else None

    def _describe(self) -> None:
        task = self._table.selected
        visits = ", ".join(f"{mean:.2f} at step {step}" for step, _, mean in task.visits[::-1][:100]) if task else ""
        self._detail.entitle(task.id if task else "Task")
        reason = lines_of(task.reason, "magenta") if task else []
        self._detail.show([*reason, *lines_of(visits and f"Mean reward: {visits}")], from_top=True)
