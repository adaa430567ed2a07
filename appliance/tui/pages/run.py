"""What the run is: its state, checkpoints, history, versions and recipe."""

from rich.text import Text
from textual.app import ComposeResult

from appliance.errors import UserError
from appliance.store.describe import outcome
from appliance.tui.evidence import heading
from appliance.tui.formatting import clock, size
from appliance.tui.page import Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Line, Pager, lines_of
from appliance.utils.files import read_text
from appliance.utils.text import as_launched


class Run(Page):
    HINTS = (("↑↓", "scroll"), ("/", "search"), ("c", "checkpoint"), ("p", "pause"), ("S", "stop"), ("r", "runs"))
    crumb = "Run"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._pager = self.main = Pager("Run")
        self._shown: object = None
        self._changing = 0

    def compose(self) -> ComposeResult:
        yield self._pager

    def load(self) -> None:
        watched, run = self.watched, self.watched.run
        if (shown := (run, self.store.newest_event_id())) == self._shown:
            return
        self._shown = shown
        history: list[Line] = [
            (
                f"{clock(each.time)}  {each.kind:<10}  {' '.join(each.message[:400].split())}",
                "yellow" * (each.kind == "operator"),
            )
            for each in self.store.events()
        ]
        state = "\n".join([*outcome(run, watched.evals), f"Folder: {run.folder}"])
        sections = {
            "State": [*lines_of(as_launched(state)), *lines_of(as_launched(run.error), "red")],
            "Checkpoints": self._checkpoints(),
            "Versions": lines_of(
                "\n".join(str(self.store.get(key) or "").strip() for key in ("versions", "stack")).strip()
            ),
            "Recipe": self._recipe(),
            "History": history,
        }
        none = [("None.", "dim")]
        changing = sum(2 + len(sections[title] or none) for title in ("State", "Checkpoints"))
        self._pager.shift(self._changing, changing - self._changing)
        self._changing = changing
        self._pager.show(
            [line for title, lines in sections.items() for line in (heading(title), *(lines or none), Text())][:-1]
        )

    def _checkpoints(self) -> list[Line]:
        lines: list[Line] = []
        for step in self.watched.checkpoints():
            folder = self.watched.folder.path / f"checkpoints/step-{step:08d}"
            taken = sum(path.stat().st_size for path in folder.rglob("*"))
            lines.append((f"step {step:<6} {size(taken):>6}  {clock(folder.stat().st_mtime)}", ""))
        return lines

    def _recipe(self) -> list[Line]:
        try:
            return lines_of(
                read_text(self.watched.folder.recipe, "recipe", 1), lambda line: "bold" * line.startswith("[")
            )
        except UserError as error:
            return [(error.cause, "red")]
