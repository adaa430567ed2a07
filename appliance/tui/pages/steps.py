"""A row for each step, the newest first."""

from functools import partial

from textual.app import ComposeResult

from appliance.store.describe import duration
from appliance.store.views import StepView
from appliance.tui.formatting import change, count, number
from appliance.tui.page import Keys, Page
from appliance.tui.pages.step import Step, open_extreme
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.table import Cells, Column, Rows, Table

_COLUMNS = [
    *(Column(title, width, right=True) for title, width in (("step", 5), ("reward", 6), ("change", 6), ("signal", 7))),
    *(Column(title, 6, right=True) for title in ("errors", "limits", "tokens", "time")),
    *(Column(title, 11, right=True, least=118) for title in ("entropy", "grad norm", "logprob gap")),
    Column(" notes", 10, grow=1),
]


class Steps(Page):
    HINTS = (("enter", "open"), ("w", "worst diff"), ("/", "filter"), ("!", "only dips"))
    crumb = "Steps"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._rewards: dict[int, float] = {}
        self._notes: dict[int, str] = {}
        self._shown: object = None
        rows = Rows[StepView](
            _COLUMNS,
            self._cells,
            lambda step: step.step,
            lambda step: f"{step.step} {self._notes.get(step.step, '')}",
            lambda step: step.reward < self._rewards.get(step.step - 1, 0),
        )
        self._table = self.main = Table("Steps", rows, "No step has been trained yet.", self._moved)

    def compose(self) -> ComposeResult:
        yield self._table

    def load(self) -> None:
        watched = self.watched
        if (shown := (watched.edition, watched.evals, watched.run.checkpoint_step)) != self._shown:
            self._shown, self._rewards = shown, {step.step: step.reward for step in watched.steps}
            self._notes = dict.fromkeys(watched.checkpoints(), "checkpoint ")
            for each in watched.evals:
                self._notes[each.step] = f"held-out {number(each.rate, '.0%')} {self._notes.get(each.step, '')}"
            self._table.show(watched.steps[::-1])
        if watched.cursor is not None:
            self._table.select(watched.cursor)

    def keys(self) -> Keys:
        if not (step := self._table.selected):
            return {}
        return {
            "enter": partial(self._open, step),
            **{key: partial(self._open_extreme, step, key) for key in "bw"},
        }

    def _open(self, step: StepView) -> None:
        self.watched.cursor = step.step
        self.ui.open(Step(self.watched))

    def _open_extreme(self, step: StepView, key: str) -> None:
        open_extreme(self, self.store.groups_of(step.step), key)

    def _moved(self) -> None:
        # A filter moves the table's cursor too, but chooses no step.
        if self._table.selected and self._table.touched:
            self.watched.cursor, self._table.touched = self._table.selected.step, False

    def _cells(self, step: StepView) -> Cells:
        tally, before = self.store.tally(step.step), self._rewards.get(step.step - 1)
        return [
            *(str(step.step), number(step.reward, ".2f"), change(None if before is None else step.reward - before)),
            *(f"{step.mixed_groups}/{step.groups}", str(tally.outcomes["infra error"]), str(tally.limited)),
            *(count(tally.tokens), duration(step.ended - step.began)),
            *(number(step.metrics.get(name)) for name in ("entropy", "grad_norm", "logprob_gap")),
            self._notes.get(step.step, ""),
        ]
