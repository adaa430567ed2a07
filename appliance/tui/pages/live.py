"""The page of the episodes that are running."""

import time

from textual.app import ComposeResult

from appliance.machine.usage import ProcessUse, process_trees
from appliance.store.describe import format_duration
from appliance.store.heartbeat import EpisodeStatus
from appliance.store.views import EpisodeView
from appliance.tui.episode_text import first_prompt_lines, transcript_lines
from appliance.tui.formatting import episode_duration, episode_state, short_size
from appliance.tui.page import Page, PageHost
from appliance.tui.pages.episode import EpisodePage
from appliance.tui.widgets.pager import Line, Pager
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Cells, Column, Table, TableSpec
from appliance.utils.text import one_line

_COLUMNS = [
    Column("episode", 7, right=True),
    Column("task", 14, grow=1),
    Column("phase", 9),
    Column("age", 6, right=True),
    Column("in phase", 8, right=True, min_table_width=100),
    Column("turn", 4, right=True),
    Column("CPU", 4, right=True),
    Column("mem", 5, right=True),
    Column("command", 17, grow=3),
]
_MEASURE_EVERY_SECONDS = 2.5
_SANDBOX_PROCESS_WORDS = ("guest", "bwrap")
"""These are in the command lines of the sandbox's own processes."""
_NO_STATUS = EpisodeStatus(pid=None, command="", sampling=False)


def _phase_name(episode: EpisodeView, status: EpisodeStatus) -> str:
    if episode.phase == "sandbox":
        return "starting"
    if episode.phase == "acting":
        return "sampling" if status.sampling else "tool"
    return episode_state(episode)


def _time_in_phase(episode: EpisodeView) -> str:
    if episode.ending:
        return ""
    return format_duration(time.time() - (episode.grading or episode.acting or episode.began))


def _agent_command(processes: list[ProcessUse]) -> str:
    """The command line of the last process in a sandbox that is not the sandbox's own."""
    for process in reversed(processes):
        if not any(word in process.command for word in _SANDBOX_PROCESS_WORDS):
            return process.command
    return ""


class LivePage(Page):
    """The running episodes, the oldest first, with what their sandboxes do and the selected one's newest turn."""

    DEFAULT_CSS = "LivePage Table { height: 60%; }"
    HINTS = (("enter", "follow"), ("X", "cancel"), ("E", "exclude task"), ("/", "filter"))
    label = "Live"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._measured_at = 0.0
        self._processes: dict[int, list[ProcessUse]] = {}
        """The processes of each sandbox, by the id of the first."""
        self._shown_episode_id: int | None = None
        self._shown_state: object = None
        spec = TableSpec[EpisodeView](
            columns=_COLUMNS,
            cells=self._cells,
            key=lambda episode: episode.id,
            search_text=lambda episode: " ".join(map(str, self._cells(episode))),
        )
        self._table = self.main = Table("Running", spec, "No episode is running.", on_move=self._show_newest_turn)
        self._turn = Pager("Newest turn")

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._turn

    def load(self) -> None:
        running = self.store.live_episodes() if self.watched.run.pid else []
        title = f"Running: {len(running)}"
        if held_out := sum(episode.kind == "eval" for episode in running):
            title += f", of which {held_out} for the evaluation"
        self._table.set_titles(title)
        self._table.empty_text = f"No episode is running. {one_line(self.watched.run.activity)}"
        self._table.show(self._with_selected(running))
        self._show_newest_turn()
        self._measure_sandboxes()

    def keys(self) -> KeyMap:
        episode = self._table.selected
        if not episode:
            return {}

        def follow() -> None:
            self.host.push_page(EpisodePage(self.host, episode.id, follow=True))

        return {"enter": follow, "f": follow}

    def selected_episode(self) -> int | None:
        return self._table.selected.id if self._table.selected else None

    def selected_task(self) -> str | None:
        return self._table.selected.task if self._table.selected else None

    def _with_selected(self, running: list[EpisodeView]) -> list[EpisodeView]:
        """Add the episode that the user has selected, if it has ended. It stays until the cursor leaves it."""
        selected = self._table.selected
        if not selected or not self._table.touched or any(episode.id == selected.id for episode in running):
            return running
        ended = self.store.episode(selected.id) or selected
        return sorted([*running, ended], key=lambda episode: episode.id)

    def _measure_sandboxes(self) -> None:
        """Read the CPU and memory use of the sandboxes in view, if the last reading is old."""
        statuses = map(self._status, self._table.visible_rows)
        pids = {status.pid for status in statuses if status.pid}
        is_due = time.monotonic() - self._measured_at > _MEASURE_EVERY_SECONDS or not self._processes
        if pids and is_due:
            self._measured_at = time.monotonic()
            self.read_in_background(lambda: process_trees(pids), self._show_processes)

    def _show_processes(self, processes: dict[int, list[ProcessUse]]) -> None:
        self._processes = processes
        self._table.redraw()

    def _show_newest_turn(self) -> None:
        """Fill the lower pane, unless the user has scrolled it and the same episode is still selected."""
        episode = self._table.selected
        state = (episode.id, episode.turns, self.store.has_prompt(episode.id)) if episode else None
        is_being_read = episode and self._turn.touched and episode.id == self._shown_episode_id
        if state == self._shown_state or is_being_read:
            return
        self._shown_state = state
        self._shown_episode_id = episode.id if episode else None
        title, lines = self._newest_turn(episode)
        self._turn.set_titles(title)
        self._turn.following = bool(episode)
        self._turn.show(lines, from_top=True)

    def _newest_turn(self, episode: EpisodeView | None) -> tuple[str, list[Line]]:
        """The title and the lines of the episode's newest turn, or of its prompt while it has no turn."""
        if not episode:
            return "Newest turn", [("None yet.", "dim")]
        name = f"Held-out episode {episode.id}" if episode.kind == "eval" else f"Episode {episode.id}"
        if not episode.turns:
            return f"{name}, first prompt", first_prompt_lines(episode, self.store.prompt(episode.id))
        (turn,) = self.store.turns(episode.id, episode.turns - 1)
        return f"{name}, turn {episode.turns}", transcript_lines(turn)

    def _status(self, episode: EpisodeView) -> EpisodeStatus:
        """What the supervisor's heartbeat says that the episode is doing."""
        heartbeat = self.watched.heartbeat
        if episode.ending or not heartbeat:
            return _NO_STATUS
        return heartbeat.episodes.get(episode.id, _NO_STATUS)

    def _cells(self, episode: EpisodeView) -> Cells:
        status = self._status(episode)
        processes = self._processes.get(status.pid or 0, [])
        return [
            str(episode.id),
            episode.task,
            _phase_name(episode, status),
            episode_duration(episode),
            _time_in_phase(episode),
            str(episode.turns),
            f"{sum(process.percent for process in processes):.0f}%" if processes else "",
            short_size(sum(process.resident_bytes for process in processes)) if processes else "",
            # An agent program starts its own commands, so only the list of processes knows them.
            status.command or _agent_command(processes),
        ]
