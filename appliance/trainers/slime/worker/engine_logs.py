"""An engine dies in a process of its own. If it ran out of memory, it says so only in Ray's logs."""

import re
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from appliance.errors import InfraError
from appliance.trainers.protocol import SupervisorClient, memory_cause

# SGLang also logs shortages that it survives.
_CRASH = re.compile(r"Scheduler hit an exception(?s:.*?)\n([\w.]+Error: .*out of memory.*)")
_LONGEST_TRACEBACK = 1 << 16
_SECONDS = 1
_FIX = "Lower --sglang-mem-fraction-static in slime.flags by 0.1. If that is not enough, lower train.concurrency."


class EngineLogs:
    def __init__(self, sockets: Path) -> None:
        self._folder = sockets / "session_latest" / "logs"
        self._read: dict[Path, int] = {}

    def memory_failure(self) -> InfraError | None:
        """In what has been logged since the last call."""
        for path in self._folder.glob("worker-*.err"):
            with suppress(OSError), path.open("rb") as file:
                if (size := path.stat().st_size) > (seen := self._read.get(path, 0)):
                    self._read[path] = size
                    file.seek(max(0, seen - _LONGEST_TRACEBACK))
                    if crash := _CRASH.search(file.read().decode(errors="replace")):
                        return InfraError(memory_cause("sampling", crash[1]), _FIX)
        return None


def watch_engines(sockets: Path, engines: Sequence[str], supervisor: SupervisorClient, ending: threading.Event) -> None:
    """Report an engine's death, unless the driver is `ending` and has shut the engines down itself.

    The driver would notice only at the next weight update, which never comes without episodes.
    """

    def watch() -> None:
        logs, gone = EngineLogs(sockets), None
        while not (failure := logs.memory_failure() or gone):
            time.sleep(_SECONDS)
            if any(map(_is_gone, engines)) and not ending.is_set():
                gone = InfraError("An SGLang engine has died.", "See `appliance logs --trainer`.")
        supervisor.failed(failure.cause, failure.fix)

    threading.Thread(target=watch, daemon=True).start()


def _is_gone(url: str) -> bool:
    """A busy engine may be slow to accept. Only a dead one refuses."""
    address = urlsplit(url)
    try:
        socket.create_connection((address.hostname or "", address.port or 80), timeout=5).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
