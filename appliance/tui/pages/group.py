"""The episodes of one task that were compared with each other, and the best one's diff beside the worst one's."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from appliance.store.views import EpisodeView
from appliance.tui import evidence
from appliance.tui.formatting import best, change, count, lasted, mark, notes, number, state, worst
from appliance.tui.page import Keys, Page
from appliance.tui.pages.episode import Episode
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Pager
from appliance.tui.widgets.table import Column, Rows, Table

_EPISODES = Rows[EpisodeView](
    [
        *(Column("", 1), Column("episode", 7, right=True), Column("reward", 6, right=True)),
        *(Column("advantage", 9, right=True), Column("turns", 5, right=True), Column("tokens", 6, right=True)),
        *(Column("time", 6, right=True), Column("ending", 13), Column("notes", 5, grow=1)),
    ],
    lambda each: [
        *(Text(*mark(each)), str(each.id), number(each.reward), change(each.advantage), str(each.turns)),
        *(count(each.sampled_tokens), lasted(each), state(each), notes(each)),
    ],
    lambda each: each.id,
    lambda each: f"{each.id} {state(each)} {notes(each)}",
    lambda each: bool(each.ending) and (each.reward or 0) < 1,
)


class Group(Page):
    DEFAULT_CSS = "Group Table { max-height: 55%; } Group Pager { width: 1fr; }"
    HINTS = (("enter", "open"), ("d", "diff"), ("b w", "best, worst"), ("J K", "scroll diffs"), ("esc", "back"))

    def __init__(self, watched: WatchedRun, group: int) -> None:
        super().__init__(watched)
        self._number = group
        self._table = self.main = Table("Episodes", _EPISODES, "None yet.")
        self._sides = {"Best": Pager("Best"), "Worst": Pager("Worst")}
        self._compared: dict[str, tuple[int, str | None]] = {}

    def compose(self) -> ComposeResult:
        yield self._table
        yield Horizontal(*self._sides.values())

    def load(self) -> None:
        self._group = group = self.store.group(self._number)
        self.crumb = group.task
        when = "not trained yet" if group.step is None else f"step {group.step}"
        self._table.entitle(f"Group {group.id}, {'held-out, ' * (group.kind == 'eval')}{when}")
        self._table.styles.height = len(group.episodes) + 3
        self._table.show(group.episodes)
        if not self._compared:
            self._table.select(worst(group.episodes).id)
        for side, episode in (("Best", best(group.episodes)), ("Worst", worst(group.episodes))):
            if self._compared.get(side) != (now := (episode.id, episode.ending)) and not self._sides[side].touched:
                self._compared[side] = now
                self._sides[side].entitle(f"{side}: episode {episode.id}, reward {number(episode.reward)}")
                self._sides[side].show(evidence.short_diff(episode, self.store.body(episode.id)), from_top=True)

    def keys(self) -> Keys:
        episodes, chosen = self._group.episodes, self._table.selected
        return {
            **{key: partial(self._open, chosen, key) for key in "tdex"},
            "enter": lambda: self._open(chosen, "t"),
            "b": lambda: self._open(best(episodes), "d"),
            "w": lambda: self._open(worst(episodes), "d"),
            "J": lambda: self._scroll(5),
            "K": lambda: self._scroll(-5),
        }

    def episode_in_view(self) -> int | None:
        return self._table.selected and self._table.selected.id

    def task_in_view(self) -> str:
        return self._group.task

    def _scroll(self, rows: int) -> None:
        for pager in self._sides.values():
            pager.move(rows)

    def _open(self, episode: EpisodeView | None, view: str) -> None:
        if episode:
            self.ui.open(Episode(self.watched, episode.id, view, follow=not episode.ending))
