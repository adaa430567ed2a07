"""The first process of every command in the GPU stack: `subreaper.py ARGUMENTS` runs `python ARGUMENTS` in $HOME.

Ray and SGLang start processes that leave their session and outlive their parent. As a subreaper, this process becomes
their parent. It ends them all when the command ends, when its own standard input closes, or on a signal.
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


class _ProcessTree:
    """The command, and every process that descends from it."""

    def __init__(self, arguments: list[str]) -> None:
        # The command gets a session of its own, so that a signal to our group reaches it only through us.
        self._command = subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.DEVNULL, cwd=os.environ.get("HOME"), start_new_session=True
        )
        self.exit_status: int | None = None

    def reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._command.pid and self.exit_status is None:
                code = os.waitstatus_to_exitcode(wait_status)
                self._command.returncode = code
                self.exit_status = code if code >= 0 else 128 - code

    def end(self, signal_number: signal.Signals, seconds: float) -> None:
        """Send each process the signal once, and wait up to `seconds` for them all to end."""
        deadline = time.monotonic() + seconds
        signalled: set[int] = set()
        while self.reap() and time.monotonic() < deadline:
            for pid in _descendants() - signalled:
                signalled.add(pid)
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal_number)
            time.sleep(_TICK_SECONDS)


def _descendants() -> set[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    tree = [os.getpid()]
    for pid in tree:
        tree += children.pop(pid, [])
    return set(tree[1:])


def _input_closed() -> bool:
    """Wait up to one tick, and return whether standard input has closed."""
    readable, _, _ = select.select([0], [], [], _TICK_SECONDS)
    return bool(readable) and not os.read(0, 4096)


def main(arguments: list[str]) -> int:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    tree = _ProcessTree(arguments)
    try:
        while tree.reap() and tree.exit_status is None and not signals and not _input_closed():
            pass
    finally:
        tree.end(signal.SIGTERM, _GRACE_SECONDS)
        tree.end(signal.SIGKILL, _KILL_SECONDS)
    return 128 + signal.SIGKILL if tree.exit_status is None else tree.exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
