"""The keys."""

from rich.text import Text
from textual.app import ComposeResult

from appliance.tui.evidence import heading
from appliance.tui.formatting import LEGEND
from appliance.tui.page import Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Line, Pager

_KEYS = {
    "Everywhere": {
        "1 to 8, 0": "the tabs; 0 is the set-up",
        "enter, esc": "go down to a step, a group or an episode; come back",
        "↑↓ j k g G": "move, also with PgUp and PgDn",
        "/  n N  !": "filter a table or search a text; next match; failures only",
        "a  r  T": "alerts; another run; light or dark",
        "ctrl+p": "the command palette",
        "q": "detach. The run goes on",
    },
    "From the curve to a diff": {
        "←→ h l  H L": "move the step cursor by one, or by ten",
        "f": "follow the newest step, turn or log line",
        "w  b": "the diff of the worst or the best episode",
        "v": "in a step: the last held-out evaluation",
        "t d e x": "in an episode: transcript, diff, tests, exact tokens",
        "←→  [ ]  y": "in an episode: turn; sibling; copy",
        "s": "in the tokens: go to the first that was sampled",
        "J K": "scroll the lower pane",
        "o": "in Metrics: overlay a run. Choose this run to undo it",
    },
    "Steering (recorded; S, X and E ask first)": {
        "p": "pause, or resume",
        "c": "checkpoint now",
        "S": "save and stop",
        "X": "cancel the selected episode",
        "E": "exclude the selected task, or take it back",
    },
    "Signs": {
        "episodes": LEGEND,
        "charts": "● cursor  ◆ held-out  c checkpoint  ! not finite",
        "signal": "a group's rewards differ, so it teaches something",
    },
}


class Help(Page):
    HINTS = (("↑↓", "scroll"), ("esc", "back"))
    crumb = "Help"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        lines: list[Line] = []
        for title, keys in _KEYS.items():
            lines += [
                heading(title),
                *(Text.assemble((f"{key:<13}", "bold"), what) for key, what in keys.items()),
                Text(),
            ]
        self.main = Pager("Keys")
        self.main.show(lines[:-1])

    def compose(self) -> ComposeResult:
        yield self.main
