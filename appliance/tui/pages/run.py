"""The page that describes the run as a whole."""

from textual.app import ComposeResult

from appliance.errors import UserError
from appliance.store.describe import outcome_lines
from appliance.tui.formatting import local_time, short_size
from appliance.tui.page import Page, PageHost
from appliance.tui.widgets.pager import Line, Pager, lines_of, section_lines
from appliance.utils.files import read_text
from appliance.utils.step_folders import step_of
from appliance.utils.text import with_launch_command


class RunPage(Page):
    """The run's state, checkpoints, software versions, recipe and history, as one text."""

    HINTS = (("↑↓", "scroll"), ("/", "search"), ("c", "checkpoint"), ("p", "pause"), ("S", "stop"), ("r", "runs"))
    label = "Run"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._pager = self.main = Pager("Run")
        self._shown_state: object = None
        self._changing_lines = 0
        """The length of the first two sections, which grow and shrink above what the user may be reading."""

    def compose(self) -> ComposeResult:
        yield self._pager

    def load(self) -> None:
        state = (self.watched.run, self.store.newest_event_id())
        if state == self._shown_state:
            return
        self._shown_state = state
        sections = {
            "State": self._state_lines(),
            "Checkpoints": self._checkpoint_lines(),
            "Versions": self._version_lines(),
            "Recipe": self._recipe_lines(),
            "History": self._history_lines(),
        }
        for lines in sections.values():
            if not lines:
                lines.append(("None.", "dim"))
        # Each section also has a heading and an empty line.
        changing_lines = sum(len(sections[title]) + 2 for title in ("State", "Checkpoints"))
        self._pager.keep_place(self._changing_lines, added_lines=changing_lines - self._changing_lines)
        self._changing_lines = changing_lines
        self._pager.show(section_lines(sections))

    def _state_lines(self) -> list[Line]:
        run = self.watched.run
        summary = "\n".join([*outcome_lines(run, self.watched.evals), f"Folder: {run.folder}"])
        return [*lines_of(with_launch_command(summary)), *lines_of(with_launch_command(run.error), "red")]

    def _checkpoint_lines(self) -> list[Line]:
        lines: list[Line] = []
        for folder in self.watched.folder.checkpoints():
            size = short_size(sum(path.stat().st_size for path in folder.rglob("*")))
            lines.append((f"step {step_of(folder):<6} {size:>6}  {local_time(folder.stat().st_mtime)}", ""))
        return lines

    def _version_lines(self) -> list[Line]:
        texts = [str(self.store.get(key) or "").strip() for key in ("versions", "stack")]
        return lines_of("\n".join(texts).strip())

    def _recipe_lines(self) -> list[Line]:
        try:
            recipe = read_text(self.watched.folder.recipe, "recipe", 1)
        except UserError as error:
            return [(error.cause, "red")]
        return lines_of(recipe, lambda line: "bold" if line.startswith("[") else "")

    def _history_lines(self) -> list[Line]:
        lines: list[Line] = []
        for event in self.store.events():
            message = " ".join(event.message[:400].split())
            style = "yellow" if event.kind == "operator" else ""
            lines.append((f"{local_time(event.time)}  {event.kind:<10}  {message}", style))
        return lines
