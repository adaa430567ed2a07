"""The help page."""

from rich.text import Text
from textual.app import ComposeResult

from appliance.tui.formatting import LEGEND
from appliance.tui.page import Page, PageHost
from appliance.tui.widgets.pager import Pager, section_lines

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
    "Controls (recorded; S, X and E ask first)": {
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


class HelpPage(Page):
    """A list of all keys, and of the signs that the other pages use."""

    HINTS = (("↑↓", "scroll"), ("esc", "back"))
    IS_TRANSIENT = True
    label = "Help"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        sections = {
            title: [Text.assemble((f"{key:<13}", "bold"), meaning) for key, meaning in keys.items()]
            for title, keys in _KEYS.items()
        }
        self.main = Pager("Keys")
        self.main.show(section_lines(sections))

    def compose(self) -> ComposeResult:
        yield self.main
