"""The supervisor's and the trainer's logs."""

from pathlib import Path

from textual.app import ComposeResult

from appliance.tui.page import Keys, Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Line, Pager
from appliance.utils.files import MIB

_TAIL_BYTES = MIB // 2
_MOST_LINES = 30_000
_ERROR_WORDS = ("ERROR", "Error", "error:", "CRITICAL", "Traceback", "Exception", "out of memory")


class Tail:
    """The end of a file that grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.lines: list[tuple[str, str]] = []

    def read(self, may_forget: bool = True) -> bool:
        """Whether the lines have changed. While someone reads the old ones, no more are taken than fit."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size == self._offset or (len(self.lines) > _MOST_LINES and not may_forget):
            return False
        if size < self._offset:
            self.lines, self._offset = [], 0
        if size:
            with self._path.open("rb") as file:
                if (start := file.seek(max(self._offset, size - _TAIL_BYTES))) > self._offset:
                    self.lines.append((f"[... {start - self._offset:,} bytes are left out ...]", "dim"))
                data = file.read(size - start)
            # Half a line waits for its end, unless it is all that there is room for.
            whole = data if len(data) == _TAIL_BYTES else data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            self._offset = start + len(whole)
            self.lines += [(line, _style(line)) for line in whole.decode(errors="replace").splitlines() if line]
        if may_forget:
            del self.lines[:-_MOST_LINES]
        return True


def _style(line: str) -> str:
    for word in _ERROR_WORDS:
        if word in line:
            return "red"
    return "yellow" if "WARNING" in line else ""


class Logs(Page):
    HINTS = (("←→", "other log"), ("f", "follow"), ("/", "search"), ("n N", "next"), ("!", "errors only"))
    crumb = "Logs"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._tails = {name: Tail(watched.folder.log(name)) for name in ("supervisor", "trainer")}
        self._which, self._errors_only = "supervisor", False
        self._pager = self.main = Pager("Logs")
        self._pager.following = True

    def compose(self) -> ComposeResult:
        yield self._pager

    def load(self, anew: bool = False) -> None:
        tail = self._tails[self._which]
        if tail.read(self._pager.following) or anew or not self._pager.content:
            lines: list[Line] = [line for line in tail.lines if line[1] == "red" or not self._errors_only]
            names = " ".join(f"[{name}]" if name == self._which else name for name in self._tails)
            self._pager.entitle(f"{names}{' · errors only' * self._errors_only}")
            self._pager.show(lines or [("No errors." if self._errors_only else "Nothing yet.", "dim")])

    def keys(self) -> Keys:
        other = next(name for name in self._tails if name != self._which)
        return {
            **dict.fromkeys(("left", "right", "h", "l"), lambda: self._change(other, self._errors_only)),
            "!": lambda: self._change(self._which, not self._errors_only),
            "f": lambda: self._pager.follow(not self._pager.following),
        }

    def _change(self, which: str, errors_only: bool) -> None:
        self._which, self._errors_only, self._pager.following = which, errors_only, True
        self.load(anew=True)
