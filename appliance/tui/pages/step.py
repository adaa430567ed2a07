"""The page of one training step, and the rows of groups that it shares with the overview."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from rich.text import Text
from textual.app import ComposeResult

from appliance.store.browser import OUTCOMES, GroupView
from appliance.store.describe import format_duration
from appliance.store.views import EpisodeView
from appliance.tui.formatting import (
    LEGEND,
    best_episode,
    change_text,
    number_text,
    outcome_sign,
    short_count,
    worst_episode,
)
from appliance.tui.page import Page, PageHost
from appliance.tui.pages.episode import EpisodePage, EpisodeTab
from appliance.tui.pages.group import GroupPage
from appliance.tui.widgets.panel import KeyMap, Panel
from appliance.tui.widgets.table import Cells, Column, Table, TableSpec

GROUP_COLUMNS = (
    Column("task", 20, grow=2),
    Column("episodes", 16, grow=1),
    Column("mean", 4, right=True),
    Column("vs usual", 8, right=True),
    Column("turns", 5, right=True, min_table_width=90),
    Column("tokens", 6, right=True, min_table_width=90),
    Column("note", 16, grow=2),
)
_STEPS_COMPARED = 10
_NOTABLE_CHANGE = 0.1
_OUTCOME_ROWS = 4
_OUTCOME_TEXT_WIDTH = 37


def group_cells(group: GroupView, usual_rewards: Mapping[str, float]) -> Cells:
    """A group's row under `GROUP_COLUMNS`. `usual_rewards` holds each task's mean reward in earlier steps."""
    episodes = group.episodes
    mean = group.mean
    change = mean - usual_rewards[group.task] if mean is not None and group.task in usual_rewards else None
    return [
        group.task,
        Text.assemble(*map(outcome_sign, episodes)),
        number_text(mean, ".2f"),
        change_text(change),
        short_count(sum(episode.turns for episode in episodes) / len(episodes)),
        short_count(sum(episode.sampled_tokens for episode in episodes)),
        group_note(group),
    ]


def group_note(group: GroupView) -> str:
    signs = Counter(outcome_sign(episode)[0] for episode in group.episodes)
    running = signs[">"]
    limited = signs["T"]
    notes = []
    if group.kind == "eval":
        notes.append("held-out")
    if running:
        notes.append(f"{running} running")
    notes += sorted({episode.error_class for episode in group.episodes if episode.ending == "infra_error"})
    if limited:
        notes.append(f"{limited} hit a limit")
    if group.kind == "train" and not running and len(set(group.rewards)) < 2:
        notes.append("no signal")
    return ", ".join(notes)


def best_and_worst_keys(host: PageHost, groups: Callable[[], Sequence[GroupView]]) -> KeyMap:
    """The keys `b` and `w`, which open the diff of the best and of the worst episode in `groups()`."""

    def open_diff(pick: Callable[[Sequence[EpisodeView]], EpisodeView]) -> None:
        if episodes := [episode for group in groups() for episode in group.episodes]:
            host.push_page(EpisodePage(host, pick(episodes).id, EpisodeTab.DIFF))

    return {"b": lambda: open_diff(best_episode), "w": lambda: open_diff(worst_episode)}


def _outcome_cell(outcome: str, counts: Counter[str], earlier: Counter[str] | None, bar_width: int) -> Text:
    """One outcome's count and share in a step, beside its share in the earlier steps if there are any."""
    share = counts[outcome] / max(1, counts.total())
    earlier_text = "-"
    is_worse = False
    if earlier is not None:
        earlier_share = earlier[outcome] / max(1, earlier.total())
        earlier_text = f"{earlier_share:.0%}"
        worse_by = earlier_share - share if outcome == "solved" else share - earlier_share
        is_worse = worse_by >= _NOTABLE_CHANGE
    if is_worse:
        style = "bold red"
    elif counts[outcome]:
        style = ""
    else:
        style = "dim"
    warning = "!" if is_worse else " "
    figures = f" {outcome:<13}{counts[outcome]:>5}{share:>6.0%}{earlier_text:>8} {warning}"
    bar = ("█" * round(bar_width * share)).ljust(bar_width + 2)
    return Text.assemble((figures, style), (bar, "cyan"))


class StepPage(Page):
    """One step: its episodes' outcomes beside those of the steps before, and its groups, the furthest fallen first.

    That tells a hard batch from a broken machine and from a worse policy.
    """

    DEFAULT_CSS = "StepPage #outcomes { height: 7; }"
    HINTS = (
        ("enter", "open"),
        ("←→", "step"),
        ("w", "worst diff"),
        ("v", "held-out"),
        ("/", "filter"),
        ("esc", "back"),
    )

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._usual_rewards: Mapping[str, float] = {}
        self._groups: list[GroupView] = []
        self._shown_state: object = None
        self._held_out = False
        """Whether the table lists the groups of the last evaluation, and not those of the step."""
        spec = TableSpec[GroupView](
            columns=GROUP_COLUMNS,
            cells=lambda group: group_cells(group, self._usual_rewards),
            key=lambda group: group.id,
            search_text=lambda group: f"{group.task} {group_note(group)}",
            is_failure=lambda group: (group.mean or 0) < 1,
        )
        self._table = self.main = Table("Groups", spec, "None.")
        self._outcomes = Panel(self._outcome_lines, title="Outcomes", name="outcomes")

    def compose(self) -> ComposeResult:
        yield self._outcomes
        yield self._table

    def load(self) -> None:
        step = self.watched.step
        if not step:
            return
        self.watched.cursor = step.step
        self.label = f"step {step.step}"
        eval_steps = [evaluation.step for evaluation in self.watched.evals if evaluation.step <= step.step]
        eval_step = max(eval_steps, default=-1)
        state = (step.id, eval_step if self._held_out else None)
        if state == self._shown_state:
            return
        self._shown_state = state
        groups = self.store.groups_of(eval_step, "eval") if self._held_out else self.store.groups_of(step.step)
        usual = self.store.usual_rewards([group.task for group in groups], step.step)
        self._usual_rewards = usual
        self._groups = sorted(groups, key=lambda group: (group.mean or 0) - usual.get(group.task, step.reward))
        self._table.set_titles(f"Held-out at step {eval_step}" if self._held_out and groups else f"Groups   {LEGEND}")
        self._table.show(self._groups)
        self._table.move(-len(groups))
        self._outcomes.set_titles(
            f"Step {step.step}: reward {step.reward:.2f} in {format_duration(step.ended - step.began)}"
        )
        self._outcomes.redraw()

    def keys(self) -> KeyMap:
        return {
            **self.step_cursor_keys(),
            **best_and_worst_keys(self.host, lambda: self._groups),
            "enter": self._open_selected,
            "v": self._toggle_held_out,
        }

    def selected_task(self) -> str | None:
        return self._table.selected.task if self._table.selected else None

    def _open_selected(self) -> None:
        if group := self._table.selected:
            self.host.push_page(GroupPage(self.host, group.id))

    def _toggle_held_out(self) -> None:
        self._held_out = not self._held_out
        self.load()

    def _outcome_lines(self, width: int, _height: int) -> list[Text]:
        """The outcomes, in two columns."""
        step = self.watched.step
        if not step:
            return []
        index = self.watched.step_index
        earlier_steps = self.watched.steps[max(0, index - _STEPS_COMPARED) : index]
        earlier_counts = None
        subtitle = ""
        if earlier_steps:
            tallies = (self.store.tally(earlier.step) for earlier in earlier_steps)
            earlier_counts = sum((tally.outcomes for tally in tallies), Counter[str]())
            subtitle = f"before: the {len(earlier_steps)} steps before it"
        self._outcomes.set_titles(subtitle=subtitle)
        counts = self.store.tally(step.step).outcomes
        bar_width = max(0, min(20, width // 2 - _OUTCOME_TEXT_WIDTH))
        cells = [_outcome_cell(outcome, counts, earlier_counts, bar_width) for outcome in OUTCOMES]
        titles = f"{'':<14}{'count':>5}{'share':>6}{'before':>8}".ljust(_OUTCOME_TEXT_WIDTH + bar_width)
        rows = [Text.assemble(*cells[row::_OUTCOME_ROWS]) for row in range(_OUTCOME_ROWS)]
        return [Text(titles + titles, "bold dim"), *rows]
