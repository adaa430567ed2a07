"""The first process of every command in the GPU stack: `subreaper.py ARGUMENTS` runs `python ARGUMENTS` in $HOME.

Ray and SGLang start processes that leave their session and outlive their parent. They all fall to the keeper, which
ends them when the command ends, when its own standard input closes, or on a signal.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_TICK_SECONDS = 0.05
_GRACE_SECONDS = 3
_KILL_SECONDS = 60  # A process that holds much GPU memory takes a while to go.


class _Family:
    def __init__(self, arguments: list[str]) -> None:
        # In a session of its own, so that a signal to our group reaches it only through us.
        self._first = subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.DEVNULL, cwd=os.environ.get("HOME"), start_new_session=True
        )
        self.status: int | None = None

    def reap(self) -> bool:
        """Whether anyone is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._first.pid and self.status is None:
                    code = self._first.returncode = os.waitstatus_to_exitcode(ended[1])
                    self.status = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def end(self, number: signal.Signals, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        told: set[int] = set()
        while self.reap() and time.monotonic() < deadline:
            for pid in _descendants() - told:
                told.add(pid)
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            time.sleep(_TICK_SECONDS)


def _descendants() -> set[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return set(found[1:])


def _input_closed() -> bool:
    return bool(select.select([0], [], [], _TICK_SECONDS)[0]) and not os.read(0, 4096)


def main(arguments: list[str]) -> int:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    family = _Family(arguments)
    try:
        while family.reap() and family.status is None and not signals and not _input_closed():
            pass
    finally:
        family.end(signal.SIGTERM, _GRACE_SECONDS)
        family.end(signal.SIGKILL, _KILL_SECONDS)
    return 128 + signal.SIGKILL if family.status is None else family.status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
