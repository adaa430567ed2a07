"""One step: how its episodes ended beside the steps before, and its groups, those that fell furthest first.

That tells a hard batch from a broken machine and from a worse policy.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from rich.text import Text
from textual.app import ComposeResult

from appliance.store.browser import OUTCOMES, GroupView
from appliance.store.describe import duration
from appliance.tui.formatting import LEGEND, best, change, count, mark, number, worst
from appliance.tui.page import Keys, Page
from appliance.tui.pages.episode import Episode
from appliance.tui.pages.group import Group
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.panel import Panel
from appliance.tui.widgets.table import Cells, Column, Rows, Table

_EARLIER = 10
GROUP_COLUMNS = (
    *(Column("task", 20, grow=2), Column("episodes", 16, grow=1), Column("mean", 4, right=True)),
    *(Column("vs usual", 8, right=True), Column("turns", 5, right=True, least=90)),
    *(Column("tokens", 6, right=True, least=90), Column("note", 16, grow=2)),
)


def group_cells(group: GroupView, usual: Mapping[str, float]) -> Cells:
    episodes, mean = group.episodes, group.mean
    turns, tokens = sum(each.turns for each in episodes), sum(each.sampled_tokens for each in episodes)
    fall = mean - usual[group.task] if mean is not None and group.task in usual else None
    marks = Text.assemble(*map(mark, episodes))
    return [
        group.task,
        marks,
        number(mean, ".2f"),
        change(fall),
        count(turns / len(episodes)),
        count(tokens),
        group_note(group),
    ]


def group_note(group: GroupView) -> str:
    signs = Counter(mark(each)[0] for each in group.episodes)
    errors = sorted({each.error_class for each in group.episodes if each.ending == "infra_error"})
    found = ["held-out"] * (group.kind == "eval") + [f"{signs['>']} running"] * bool(signs[">"]) + errors
    found += [f"{signs['T']} hit a limit"] * bool(signs["T"])
    return ", ".join(found + ["no signal"] * (group.kind == "train" and not signs[">"] and len(set(group.rewards)) < 2))


def open_extreme(page: Page, groups: Sequence[GroupView], key: str) -> None:
    """The diff of the best episode for `b`, and of the worst for `w`."""
    if episodes := [each for group in groups for each in group.episodes]:
        page.ui.open(Episode(page.watched, (best if key == "b" else worst)(episodes).id, "d"))


class Step(Page):
    DEFAULT_CSS = "Step #outcomes { height: 7; }"
    HINTS = (
        ("enter", "open"),
        ("←→", "step"),
        ("w", "worst diff"),
        ("v", "held-out"),
        ("/", "filter"),
        ("esc", "back"),
    )

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._usual: Mapping[str, float] = {}
        self._groups: list[GroupView] = []
        self._shown: tuple[int, int] | None = None
        self._held_out = False
        rows = Rows[GroupView](
            GROUP_COLUMNS,
            lambda group: group_cells(group, self._usual),
            lambda group: group.id,
            lambda group: f"{group.task} {group_note(group)}",
            lambda group: (group.mean or 0) < 1,
        )
        self._table = self.main = Table("Groups", rows, "None.")
        self._outcomes = Panel(self._outcome_lines, "Outcomes", "outcomes")

    def compose(self) -> ComposeResult:
        yield from (self._outcomes, self._table)

    def load(self) -> None:
        if not (step := self.watched.step):
            return
        self.watched.cursor, self.crumb = step.step, f"step {step.step}"
        evaluated = max((each.step for each in self.watched.evals if each.step <= step.step), default=-1)
        if self._shown == (shown := (step.id, evaluated if self._held_out else -2)):
            return
        self._shown = shown
        groups = self.store.groups_of(evaluated, "eval") if self._held_out else self.store.groups_of(step.step)
        self._usual = usual = self.store.usual_rewards([group.task for group in groups], step.step)
        self._groups = sorted(groups, key=lambda group: (group.mean or 0) - usual.get(group.task, step.reward))
        self._table.entitle(f"Held-out at step {evaluated}" if self._held_out and groups else f"Groups   {LEGEND}")
        self._table.show(self._groups)
        self._table.move(-len(groups))
        self._outcomes.entitle(f"Step {step.step}: reward {step.reward:.2f} in {duration(step.ended - step.began)}")
        self._outcomes.redraw()

    def keys(self) -> Keys:
        def held_out() -> None:
            self._held_out = not self._held_out
            self.load()

        chosen = self._table.selected
        return {
            **self.cursor_keys(),
            **{key: partial(open_extreme, self, self._groups, key) for key in "bw"},
            **({"enter": lambda: self.ui.open(Group(self.watched, chosen.id))} if chosen else {}),
            "v": held_out,
        }

    def task_in_view(self) -> str | None:
        return self._table.selected.task if self._table.selected else None

    def _outcome_lines(self, width: int, _height: int) -> list[Text]:
        if not (step := self.watched.step):
            return []
        place = self.watched.place
        now = self.store.tally(step.step).outcomes
        earlier = self.watched.steps[max(0, place - _EARLIER) : place]
        before = sum((self.store.tally(each.step).outcomes for each in earlier), Counter[str]())
        bar, cells = max(0, min(20, width // 2 - 37)), []
        for name in OUTCOMES:
            share, usual = (each[name] / max(1, each.total()) for each in (now, before))
            worse = bool(earlier) and (usual - share if name == "solved" else share - usual) >= 0.1
            cell = Text(f" {name:<13}{now[name]:>5}{share:>6.0%}", "bold red" if worse else "" if now[name] else "dim")
            cell.append(f"{f'{usual:.0%}' if earlier else '-':>8}{' !' if worse else '  '}")
            cells.append(Text.assemble(cell, (("█" * round(bar * share)).ljust(bar + 2), "cyan")))
        head = Text(f"{'':<14}{'count':>5}{'share':>6}{'before':>8}".ljust(37 + bar), "bold dim")
        self._outcomes.entitle(subtitle=f"before: the {len(earlier)} steps before it" * bool(earlier))
        return [head + head, *(Text.assemble(*cells[row::4]) for row in range(4))]
