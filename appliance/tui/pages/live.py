"""The episodes that are running, the oldest first, with what their sandboxes are doing."""

import time

from textual.app import ComposeResult

from appliance.machine.usage import ProcessUse, families
from appliance.store.describe import duration
from appliance.store.heartbeat import EpisodeStatus
from appliance.store.views import EpisodeView
from appliance.tui import evidence
from appliance.tui.formatting import lasted, size, state
from appliance.tui.page import Keys, Page
from appliance.tui.pages.episode import Episode
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Line, Pager
from appliance.tui.widgets.table import Cells, Column, Rows, Table
from appliance.utils.text import one_line

_COLUMNS = [
    *(Column("episode", 7, right=True), Column("task", 14, grow=1), Column("phase", 9), Column("age", 6, right=True)),
    *(Column("in phase", 8, right=True, least=100), Column("turn", 4, right=True), Column("CPU", 4, right=True)),
    *(Column("mem", 5, right=True), Column("command", 17, grow=3)),
]
_SAMPLE_SECONDS = 2.5
_OWN_PROCESSES = ("guest", "bwrap")


class Live(Page):
    DEFAULT_CSS = "Live Table { height: 60%; }"
    HINTS = (("enter", "follow"), ("X", "cancel"), ("E", "exclude task"), ("/", "filter"))
    crumb = "Live"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._sampled = 0.0
        self._use: dict[int, list[ProcessUse]] = {}
        self._shown: tuple[int, int, bool] | None = None
        rows = Rows[EpisodeView](
            _COLUMNS, self._cells, lambda each: each.id, lambda each: " ".join(map(str, self._cells(each)))
        )
        self._table = self.main = Table("Running", rows, "No episode is running.", self._show_turn)
        self._turn = Pager("Newest turn")

    def compose(self) -> ComposeResult:
        yield from (self._table, self._turn)

    def load(self) -> None:
        running = self.store.live_episodes() if self.watched.run.pid else []
        held_out = sum(each.kind == "eval" for each in running)
        self._table.entitle(f"Running: {len(running)}" + f", of which {held_out} for the evaluation" * bool(held_out))
        self._table.empty = f"No episode is running. {one_line(self.watched.run.activity)}"
        # The episode under the cursor stays after it has ended, until the cursor leaves it.
        chosen = self._table.selected
        if chosen and self._table.touched and all(each.id != chosen.id for each in running):
            running = sorted([*running, self.store.episode(chosen.id) or chosen], key=lambda each: each.id)
        self._table.show(running)
        self._show_turn()
        pids = {doing.pid for each in self._table.in_view if (doing := self._doing(each)).pid}
        if pids and (time.monotonic() - self._sampled > _SAMPLE_SECONDS or not self._use):
            self._sampled = time.monotonic()
            self.in_background(lambda: families(pids), self._show_use)

    def keys(self) -> Keys:
        if not (chosen := self._table.selected):
            return {}
        return dict.fromkeys(("enter", "f"), lambda: self.ui.open(Episode(self.watched, chosen.id, follow=True)))

    def episode_in_view(self) -> int | None:
        return self._table.selected and self._table.selected.id

    def task_in_view(self) -> str | None:
        return self._table.selected.task if self._table.selected else None

    def _show_use(self, use: dict[int, list[ProcessUse]]) -> None:
        self._use = use
        self._table.redraw()

    def _show_turn(self) -> None:
        chosen = self._table.selected
        shown = (chosen.id, chosen.turns, self.store.has_prompt(chosen.id)) if chosen else None
        reading = self._turn.touched and shown and self._shown and shown[0] == self._shown[0]
        if shown != self._shown and not reading:
            self._shown = shown
            title, lines = self._newest(chosen) if chosen else ("Newest turn", [("None yet.", "dim")])
            self._turn.entitle(title)
            self._turn.following = bool(chosen)
            self._turn.show(lines, from_top=True)

    def _newest(self, episode: EpisodeView) -> tuple[str, list[Line]]:
        """The title and the lines of the episode's newest turn, or of its prompt while it has no turn."""
        name = f"{'Held-out episode' if episode.kind == 'eval' else 'Episode'} {episode.id}"
        if not episode.turns:
            return f"{name}, first prompt", evidence.before_first_reply(episode, self.store.prompt(episode.id))
        (turn,) = self.store.turns(episode.id, episode.turns - 1)
        return f"{name}, turn {episode.turns}", evidence.transcript(turn)

    def _doing(self, episode: EpisodeView) -> EpisodeStatus:
        pulse = None if episode.ending else self.watched.pulse
        return (pulse and pulse.episodes.get(episode.id)) or EpisodeStatus(None, "", False)

    def _cells(self, episode: EpisodeView) -> Cells:
        doing = self._doing(episode)
        family = self._use.get(doing.pid or 0, [])
        phase = {"sandbox": "starting", "acting": "sampling" if doing.sampling else "tool"}.get(episode.phase)
        since = "" if episode.ending else duration(time.time() - (episode.grading or episode.acting or episode.began))
        # An agent program starts its own commands, so only the process list knows them.
        theirs = [each.command for each in family if not any(word in each.command for word in _OWN_PROCESSES)]
        return [
            *(str(episode.id), episode.task, phase or state(episode), lasted(episode), since, str(episode.turns)),
            f"{sum(each.percent for each in family):.0f}%" if family else "",
            size(sum(each.resident_bytes for each in family)) if family else "",
            doing.command or "".join(theirs[-1:]),
        ]
