"""Every series, with a chart of the one under the cursor, and another run's on the same axes."""

from collections import defaultdict
from collections.abc import Sequence

from textual.app import ComposeResult

from appliance.store.browser import Browser
from appliance.store.folder import RunFolder
from appliance.store.views import EvalView, StepView
from appliance.tui.formatting import number, trend
from appliance.tui.page import Keys, Page
from appliance.tui.pages.runs import Runs
from appliance.tui.pages.step import Step
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.chart import Chart, Series
from appliance.tui.widgets.panel import Panel
from appliance.tui.widgets.table import Cells, Column, Rows, Table


def _all_series(steps: Sequence[StepView], evals: Sequence[EvalView]) -> dict[str, Series]:
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for step in steps:
        own = {"reward": step.reward, "groups_with_signal": step.mixed_groups / max(1, step.groups)}
        own |= {"step_seconds": step.ended - step.began, "waiting_seconds": step.batched - step.began}
        for name, value in (own | step.metrics).items():
            found[name][step.step] = value
    if held_out := {each.step: each.rate for each in evals if each.episodes}:
        found["held_out"] = held_out
    return {name: found[name] for name in sorted(found, key=lambda name: (name != "reward", name))}


class Metrics(Page):
    DEFAULT_CSS = (
        "Metrics { layout: horizontal; } Metrics Table { width: 36%; min-width: 34; } Metrics #chart { width: 1fr; }"
    )
    HINTS = (("↑↓", "series"), ("←→", "step"), ("o", "overlay a run"), ("/", "filter"), ("enter", "open step"))
    crumb = "Metrics"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._series: dict[str, Series] = {}
        self._other: tuple[str, dict[str, Series]] = ("", {})
        self._read: object = None
        self._drawn: object = None
        self._chart = Chart({})
        columns = [Column("series", 18, grow=1), Column("value", 9, right=True), Column("trend", 16, least=50)]
        self._table = self.main = Table("Series", Rows[str](columns, self._cells, str, str), "None yet.", self.load)
        self._panel = Panel(lambda width, height: self._chart.draw(width, height), "Chart", "chart")

    def compose(self) -> ComposeResult:
        yield from (self._table, self._panel)

    def load(self) -> None:
        watched, (other, others) = self.watched, self._other
        if (read := (watched.edition, watched.evals)) != self._read:
            self._read, self._series = read, _all_series(watched.steps, watched.evals)
            self._table.show(list(self._series))
        name, step = self._table.selected or "", watched.step.step if watched.step else None
        if (drawn := (read, name, step, other)) != self._drawn:
            self._drawn, ours, theirs = drawn, self._series.get(name, {}), others.get(name, {})
            self._chart = Chart(ours, step, other=theirs)
            title = f"{name}: {number(ours.get(step or 0))} at step {step or 0}" if name else "Chart"
            self._panel.entitle(title, other and f"··· {number(theirs.get(step or 0))} in {other}")
            self._panel.redraw()
            self._table.redraw()

    def keys(self) -> Keys:
        return {
            **self.cursor_keys(),
            "o": lambda: self.ui.open(Runs(self.watched, "Overlay a run", self._overlay)),
            **({"enter": lambda: self.ui.open(Step(self.watched))} if self.watched.step else {}),
        }

    def _overlay(self, folder: RunFolder) -> None:
        """Choosing the run on the screen takes the overlay away."""
        with Browser(folder) as store:
            same = folder == self.watched.folder
            self._other = ("", {}) if same else (folder.name, _all_series(store.history(), store.evals()))
        self.ui.open_tab(Metrics)

    def _cells(self, name: str) -> Cells:
        series, step = self._series[name], self.watched.step.step if self.watched.step else 0
        return [
            name,
            number(series.get(step)),
            trend([series.get(each) for each in range(max(1, step - 15), step + 1)]),
        ]
