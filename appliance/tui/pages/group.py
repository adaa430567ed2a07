"""The page of one group: the episodes of one task that were compared with each other."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from appliance.store.views import EpisodeView
from appliance.tui.episode_text import short_diff_lines
from appliance.tui.formatting import (
    best_episode,
    change_text,
    episode_duration,
    episode_notes,
    episode_state,
    number_text,
    outcome_sign,
    short_count,
    worst_episode,
)
from appliance.tui.page import Page, PageHost
from appliance.tui.pages.episode import EpisodePage, EpisodeTab
from appliance.tui.widgets.pager import Pager
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Column, Table, TableSpec

_EPISODE_TABLE = TableSpec[EpisodeView](
    columns=[
        Column("", 1),
        Column("episode", 7, right=True),
        Column("reward", 6, right=True),
        Column("advantage", 9, right=True),
        Column("turns", 5, right=True),
        Column("tokens", 6, right=True),
        Column("time", 6, right=True),
        Column("ending", 13),
        Column("notes", 5, grow=1),
    ],
    cells=lambda episode: [
        Text(*outcome_sign(episode)),
        str(episode.id),
        number_text(episode.reward),
        change_text(episode.advantage),
        str(episode.turns),
        short_count(episode.sampled_tokens),
        episode_duration(episode),
        episode_state(episode),
        episode_notes(episode),
    ],
    key=lambda episode: episode.id,
    search_text=lambda episode: f"{episode.id} {episode_state(episode)} {episode_notes(episode)}",
    is_failure=lambda episode: bool(episode.ending) and (episode.reward or 0) < 1,
)


class GroupPage(Page):
    """A list of a group's episodes, above the best one's diff and the worst one's."""

    DEFAULT_CSS = """
    GroupPage Table { max-height: 55%; }
    GroupPage Pager { width: 1fr; }
    """
    HINTS = (("enter", "open"), ("d", "diff"), ("b w", "best, worst"), ("J K", "scroll diffs"), ("esc", "back"))

    def __init__(self, host: PageHost, group_id: int) -> None:
        super().__init__(host)
        self._group_id = group_id
        self._table = self.main = Table("Episodes", _EPISODE_TABLE, "None yet.")
        self._diffs = {"Best": Pager("Best"), "Worst": Pager("Worst")}
        self._shown_diffs: dict[str, tuple[int, str | None]] = {}
        """The id and the ending of the episode on each side."""

    def compose(self) -> ComposeResult:
        yield self._table
        yield Horizontal(*self._diffs.values())

    def load(self) -> None:
        self._group = group = self.store.group(self._group_id)
        self.label = group.task
        title = [f"Group {group.id}"]
        if group.kind == "eval":
            title.append("held-out")
        title.append("not trained yet" if group.step is None else f"step {group.step}")
        self._table.set_titles(", ".join(title))
        self._table.styles.height = len(group.episodes) + 3  # With the border and the columns' titles.
        self._table.show(group.episodes)
        if not self._shown_diffs:
            self._table.select(worst_episode(group.episodes).id)
        self._show_diff("Best", best_episode(group.episodes))
        self._show_diff("Worst", worst_episode(group.episodes))

    def keys(self) -> KeyMap:
        episodes = self._group.episodes
        selected = self._table.selected
        return {
            **{tab.value: partial(self._open_episode, selected, tab) for tab in EpisodeTab},
            "enter": lambda: self._open_episode(selected, EpisodeTab.TRANSCRIPT),
            "b": lambda: self._open_episode(best_episode(episodes), EpisodeTab.DIFF),
            "w": lambda: self._open_episode(worst_episode(episodes), EpisodeTab.DIFF),
            "J": lambda: self._scroll_diffs(5),
            "K": lambda: self._scroll_diffs(-5),
        }

    def selected_episode(self) -> int | None:
        return self._table.selected.id if self._table.selected else None

    def selected_task(self) -> str:
        return self._group.task

    def _show_diff(self, side: str, episode: EpisodeView) -> None:
        """Show an episode's diff on one side, unless the user has scrolled what is there."""
        pager = self._diffs[side]
        state = (episode.id, episode.ending)
        if self._shown_diffs.get(side) == state or pager.touched:
            return
        self._shown_diffs[side] = state
        pager.set_titles(f"{side}: episode {episode.id}, reward {number_text(episode.reward)}")
        pager.show(short_diff_lines(episode, self.store.body(episode.id)), from_top=True)

    def _scroll_diffs(self, rows: int) -> None:
        for pager in self._diffs.values():
            pager.move(rows)

    def _open_episode(self, episode: EpisodeView | None, tab: EpisodeTab) -> None:
        if episode:
            self.host.push_page(EpisodePage(self.host, episode.id, tab, follow=not episode.ending))
