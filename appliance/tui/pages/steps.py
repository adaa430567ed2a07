"""The page that lists all training steps."""

from textual.app import ComposeResult

from appliance.store.describe import format_duration
from appliance.store.views import StepView
from appliance.tui.formatting import change_text, number_text, short_count
from appliance.tui.page import Page, PageHost
from appliance.tui.pages.step import StepPage, best_and_worst_keys
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Cells, Column, Table, TableSpec

_COLUMNS = [
    Column("step", 5, right=True),
    Column("reward", 6, right=True),
    Column("change", 6, right=True),
    Column("signal", 7, right=True),
    Column("errors", 6, right=True),
    Column("limits", 6, right=True),
    Column("tokens", 6, right=True),
    Column("time", 6, right=True),
    Column("entropy", 11, right=True, min_table_width=118),
    Column("grad norm", 11, right=True, min_table_width=118),
    Column("logprob gap", 11, right=True, min_table_width=118),
    Column(" notes", 10, grow=1),
]


class StepsPage(Page):
    """A table with a row for each training step, the newest first."""

    HINTS = (("enter", "open"), ("w", "worst diff"), ("/", "filter"), ("!", "only dips"))
    label = "Steps"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._rewards: dict[int, float] = {}
        self._notes: dict[int, str] = {}
        self._shown_state: object = None
        spec = TableSpec[StepView](
            columns=_COLUMNS,
            cells=self._cells,
            key=lambda step: step.step,
            search_text=lambda step: f"{step.step} {self._notes.get(step.step, '')}",
            is_failure=lambda step: step.reward < self._rewards.get(step.step - 1, 0),
        )
        self._table = self.main = Table("Steps", spec, "No step has been trained yet.", on_move=self._move_step_cursor)

    def compose(self) -> ComposeResult:
        yield self._table

    def load(self) -> None:
        watched = self.watched
        state = (watched.steps_version, watched.evals, watched.run.checkpoint_step)
        if state != self._shown_state:
            self._shown_state = state
            self._rewards = {step.step: step.reward for step in watched.steps}
            self._notes = dict.fromkeys(watched.checkpoint_steps(), "checkpoint ")
            for evaluation in watched.evals:
                other_notes = self._notes.get(evaluation.step, "")
                self._notes[evaluation.step] = f"held-out {number_text(evaluation.rate, '.0%')} {other_notes}"
            self._table.show(watched.steps[::-1])
        if watched.cursor is not None:
            self._table.select(watched.cursor)

    def keys(self) -> KeyMap:
        step = self._table.selected
        if not step:
            return {}
        return {
            **best_and_worst_keys(self.host, lambda: self.store.groups_of(step.step)),
            "enter": lambda: self._open_step(step),
        }

    def _open_step(self, step: StepView) -> None:
        self.watched.cursor = step.step
        self.host.push_page(StepPage(self.host))

    def _move_step_cursor(self) -> None:
        """Put the shared step cursor on the row that the user moved to. A filter also moves, but selects no step."""
        if self._table.selected and self._table.touched:
            self.watched.cursor = self._table.selected.step
            self._table.touched = False

    def _cells(self, step: StepView) -> Cells:
        tally = self.store.tally(step.step)
        previous_reward = self._rewards.get(step.step - 1)
        return [
            str(step.step),
            number_text(step.reward, ".2f"),
            change_text(None if previous_reward is None else step.reward - previous_reward),
            f"{step.mixed_groups}/{step.groups}",
            str(tally.outcomes["infra error"]),
            str(tally.limited),
            short_count(tally.tokens),
            format_duration(step.ended - step.began),
            number_text(step.metrics.get("entropy")),
            number_text(step.metrics.get("grad_norm")),
            number_text(step.metrics.get("logprob_gap")),
            self._notes.get(step.step, ""),
        ]
