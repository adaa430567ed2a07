"""The page of all metrics."""

from collections import defaultdict
from collections.abc import Sequence

from textual.app import ComposeResult

from appliance.store.browser import Browser
from appliance.store.folder import RunFolder
from appliance.store.views import EvalView, StepView
from appliance.tui.formatting import number_text, sparkline
from appliance.tui.page import Page, PageHost
from appliance.tui.pages.runs import RunPickerPage
from appliance.tui.pages.step import StepPage
from appliance.tui.widgets.chart import Chart, Series
from appliance.tui.widgets.panel import KeyMap, Panel
from appliance.tui.widgets.table import Cells, Column, Table, TableSpec

_TREND_STEPS = 16
_COLUMNS = [
    Column("series", 18, grow=1),
    Column("value", 9, right=True),
    Column("trend", _TREND_STEPS, min_table_width=50),
]


def _all_series(steps: Sequence[StepView], evals: Sequence[EvalView]) -> dict[str, Series]:
    """Every series of a run by name: the reward first, and the rest in alphabetical order."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for step in steps:
        values = {
            "reward": step.reward,
            "groups_with_signal": step.mixed_groups / max(1, step.groups),
            "step_seconds": step.ended - step.began,
            "waiting_seconds": step.batched - step.began,
            **step.metrics,
        }
        for name, value in values.items():
            series[name][step.step] = value
    if held_out := {evaluation.step: evaluation.rate for evaluation in evals if evaluation.episodes}:
        series["held_out"] = held_out
    return {name: series[name] for name in sorted(series, key=lambda name: (name != "reward", name))}


class MetricsPage(Page):
    """A list of every series, beside a chart of the selected one. Another run can be drawn on the same axes."""

    DEFAULT_CSS = """
    MetricsPage { layout: horizontal; }
    MetricsPage Table { width: 36%; min-width: 34; }
    MetricsPage #chart { width: 1fr; }
    """
    HINTS = (("↑↓", "series"), ("←→", "step"), ("o", "overlay a run"), ("/", "filter"), ("enter", "open step"))
    label = "Metrics"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._series: dict[str, Series] = {}
        self._overlay_run = ""
        self._overlay_series: dict[str, Series] = {}
        self._series_version: object = None
        self._chart_state: object = None
        self._chart = Chart({})
        spec = TableSpec[str](columns=_COLUMNS, cells=self._cells, key=str, search_text=str)
        self._table = self.main = Table("Series", spec, "None yet.", on_move=self.load)
        self._chart_panel = Panel(lambda width, height: self._chart.draw(width, height), title="Chart", name="chart")

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._chart_panel

    def load(self) -> None:
        watched = self.watched
        version = (watched.steps_version, watched.evals)
        if version != self._series_version:
            self._series_version = version
            self._series = _all_series(watched.steps, watched.evals)
            self._table.show(list(self._series))
        name = self._table.selected or ""
        cursor = watched.step.step if watched.step else None
        chart_state = (version, name, cursor, self._overlay_run)
        if chart_state != self._chart_state:
            self._chart_state = chart_state
            self._draw_chart(name, cursor)
            self._table.redraw()

    def keys(self) -> KeyMap:
        keys = dict(self.step_cursor_keys())
        keys["o"] = lambda: self.host.push_page(RunPickerPage(self.host, "Overlay a run", self._set_overlay))
        if self.watched.step:
            keys["enter"] = lambda: self.host.push_page(StepPage(self.host))
        return keys

    def _draw_chart(self, name: str, cursor: int | None) -> None:
        series = self._series.get(name, {})
        overlay = self._overlay_series.get(name, {})
        self._chart = Chart(series, cursor=cursor, overlay=overlay)
        step = cursor or 0
        title = f"{name}: {number_text(series.get(step))} at step {step}" if name else "Chart"
        subtitle = f"··· {number_text(overlay.get(step))} in {self._overlay_run}" if self._overlay_run else ""
        self._chart_panel.set_titles(title, subtitle)
        self._chart_panel.redraw()

    def _set_overlay(self, folder: RunFolder) -> None:
        """Overlay another run's series. Choosing the run on the screen removes the overlay."""
        if folder == self.watched.folder:
            self._overlay_series = {}
            self._overlay_run = ""
        else:
            with Browser(folder) as store:
                self._overlay_series = _all_series(store.history(), store.evals())
            self._overlay_run = folder.name
        self.host.open_tab(MetricsPage)

    def _cells(self, name: str) -> Cells:
        series = self._series[name]
        cursor = self.watched.step.step if self.watched.step else 0
        recent_steps = range(max(1, cursor + 1 - _TREND_STEPS), cursor + 1)
        return [name, number_text(series.get(cursor)), sparkline([series.get(step) for step in recent_steps])]
