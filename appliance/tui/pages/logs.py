"""The page of the supervisor's and the trainer's logs."""

from pathlib import Path

from textual.app import ComposeResult

from appliance.store.folder import RunFolder
from appliance.tui.page import Page, PageHost
from appliance.tui.widgets.pager import Line, Pager
from appliance.tui.widgets.panel import KeyMap
from appliance.utils.files import MIB

_TAIL_BYTES = MIB // 2
_MAX_LINES = 30_000
_ERROR_WORDS = ("ERROR", "Error", "error:", "CRITICAL", "Traceback", "Exception", "out of memory")
_ERROR_STYLE = "red"


class LogTail:
    """The last lines of a log file that grows, each with its style."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.lines: list[tuple[str, str]] = []

    def read(self, may_drop_old: bool = True) -> bool:
        """Read what has been added to the file, and return whether the lines have changed.

        While the user reads old lines, none may be dropped. Reading then stops once there are too many.
        """
        size = self._path.stat().st_size if self._path.exists() else 0
        if size == self._offset or (len(self.lines) > _MAX_LINES and not may_drop_old):
            return False
        if size < self._offset:
            self.lines = []
            self._offset = 0
        if size:
            self._read_up_to(size)
        if may_drop_old:
            del self.lines[:-_MAX_LINES]
        return True

    def _read_up_to(self, size: int) -> None:
        start = max(self._offset, size - _TAIL_BYTES)
        with self._path.open("rb") as file:
            file.seek(start)
            data = file.read(size - start)
        if start > self._offset:
            self.lines.append((f"[... {start - self._offset:,} bytes are left out ...]", "dim"))
        # Half a line waits for its end, unless it may be all that there is room for.
        if len(data) < _TAIL_BYTES:
            last_line_end = max(data.rfind(b"\n"), data.rfind(b"\r"))
            data = data[: last_line_end + 1]
        self._offset = start + len(data)
        self.lines += [(line, _style(line)) for line in data.decode(errors="replace").splitlines() if line]


def log_tails(folder: RunFolder) -> dict[str, LogTail]:
    """A tail of each of the run's logs, by the name of the process that writes it."""
    return {name: LogTail(folder.log(name)) for name in ("supervisor", "trainer")}


def _style(line: str) -> str:
    for word in _ERROR_WORDS:
        if word in line:
            return _ERROR_STYLE
    return "yellow" if "WARNING" in line else ""


class LogsPage(Page):
    """The end of the supervisor's or the trainer's log, whole or only its errors."""

    HINTS = (("←→", "other log"), ("f", "follow"), ("/", "search"), ("n N", "next"), ("!", "errors only"))
    label = "Logs"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._tails = log_tails(self.watched.folder)
        self._log_name = "supervisor"
        self._errors_only = False
        self._pager = self.main = Pager("Logs")
        self._pager.following = True

    def compose(self) -> ComposeResult:
        yield self._pager

    def load(self) -> None:
        changed = self._tails[self._log_name].read(may_drop_old=self._pager.following)
        if changed or not self._pager.content:
            self._show_log()

    def keys(self) -> KeyMap:
        return {
            **dict.fromkeys(("left", "right", "h", "l"), self._switch_log),
            "!": self._toggle_errors_only,
            "f": lambda: self._pager.follow(not self._pager.following),
        }

    def _switch_log(self) -> None:
        self._log_name = next(name for name in self._tails if name != self._log_name)
        self._show_end()

    def _toggle_errors_only(self) -> None:
        self._errors_only = not self._errors_only
        self._show_end()

    def _show_end(self) -> None:
        self._pager.following = True
        self._tails[self._log_name].read()
        self._show_log()

    def _show_log(self) -> None:
        title = " ".join(f"[{name}]" if name == self._log_name else name for name in self._tails)
        tail = self._tails[self._log_name]
        lines: list[Line]
        if self._errors_only:
            title += " · errors only"
            lines = [(text, style) for text, style in tail.lines if style == _ERROR_STYLE] or [("No errors.", "dim")]
        else:
            lines = list(tail.lines) or [("Nothing yet.", "dim")]
        self._pager.set_titles(title)
        self._pager.show(lines)
