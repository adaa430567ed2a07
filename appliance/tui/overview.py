"""The first screen: the run's state, its set-up or its reward curve, and its episodes."""

import time
from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Footer, Static

from appliance.records import RunState
from appliance.store.describe import duration, outcome, setup_detail
from appliance.store.reader import Reader
from appliance.store.views import AlertView, EvalView, RunView, SetupView
from appliance.text import as_launched, one_line, printable
from appliance.tui.curve import RewardCurve
from appliance.tui.episode_table import EpisodeTable

_RECENT_EPISODES = 30
_STATE_COLOURS = {RunState.FAILED: "red", RunState.STOPPED: "yellow", RunState.STARTING: "yellow"}
_SETUP_MARKS = {"done": ("✓", "green"), "running": ("▶", "yellow"), "waiting": ("·", "dim"), "failed": ("✗", "red")}


class Overview(Screen[None]):
    DEFAULT_CSS = """
    #headline { height: 1; padding: 0 1; background: $panel; }
    #summary { height: auto; max-height: 50%; padding: 0 1; }
    #setup, RewardCurve, EpisodeTable { height: 1fr; border: round $primary; }
    #setup { padding: 0 1; }
    RewardCurve { min-height: 12; }
    """
    AUTO_FOCUS = "EpisodeTable"

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def compose(self) -> ComposeResult:
        yield Static(id="headline", markup=False)
        yield Static(id="summary", markup=False)
        yield Static(id="setup", markup=False)
        yield RewardCurve()
        yield EpisodeTable()
        yield Footer()

    def on_mount(self) -> None:
        self.query_one("#setup").border_title = "Set-up"
        self.call_after_refresh(self.read_store)
        self.set_interval(1, self.read_store)

    def read_store(self) -> None:
        reader = self._reader
        run, setup, evals = reader.run(), reader.setup(), reader.evals()
        setting_up = any(step.state not in ("done", "background") for step in setup) and not (
            run.state.ended and run.step
        )
        self.query_one("#headline", Static).update(_headline(run))
        self.query_one("#summary", Static).update(_summary(run, evals, reader.alerts()))
        if pulls := [setup_detail(step) for step in setup if step.state == "background" and run.pid]:
            self.query_one("#headline", Static).update(Text.assemble(_headline(run), "  ", one_line(pulls[0])))
        self.query_one("#setup", Static).update(Text("\n").join(map(_setup_line, setup)))
        self.query_one("#setup").display = setting_up
        curve, table = self.query_one(RewardCurve), self.query_one(EpisodeTable)
        curve.display = table.display = not setting_up
        curve.show(reader.rewards(), evals, run.total_steps)
        table.show(reader.live_episodes() if run.pid else [], reader.ended_episodes(_RECENT_EPISODES))
        if not setting_up and self.focused is None:
            table.focus()


def _headline(run: RunView) -> Text:
    elapsed = duration((run.ended or time.time()) - run.started) if run.pid or run.ended else ""
    return Text.assemble(
        (f" {run.state.upper()} ", f"bold reverse {_STATE_COLOURS.get(run.state, 'green')}"),
        (f" {one_line(run.name)}", "bold"),
        f"   step {run.step}/{run.total_steps}   {elapsed}",
        no_wrap=True,
    )


def _summary(run: RunView, evals: Sequence[EvalView], alerts: Sequence[AlertView]) -> Text:
    lines = [Text(printable(as_launched(line))) for line in (run.activity, *outcome(run, evals)[1:]) if line]
    lines += [Text(printable(as_launched(run.error), 2000), "red")] if run.error else []
    return Text("\n").join([*lines, *(Text(one_line(alert.message, 400), "yellow") for alert in alerts[-3:])])


def _setup_line(step: SetupView) -> Text:
    mark, style = _SETUP_MARKS.get(step.state, ("■", "yellow"))
    line = Text.assemble((f"{mark} ", style), one_line(step.title))
    if step.started and step.state in ("running", "done"):
        line.append(f"  {duration((step.ended or time.time()) - step.started)}", "dim")
    if step.state == "running" and step.detail:
        line.append(f"\n    {one_line(setup_detail(step))}")
    return line
