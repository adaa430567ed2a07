"""The part of the guest that runs under the broker of confinement/, which hands it two descriptors."""

import _ctypes
import _signal as signal  # type: ignore[import-not-found, unused-ignore]
import _struct as struct  # type: ignore[import-not-found, unused-ignore]
import fcntl
import posix

_TGKILL = 234
_LANDLOCK_RESTRICT_SELF = 446


class BrokerWatch:
    """Stands in for `SignalWatch`. A process can have only one seccomp listener, so the broker reports the signals."""

    def __init__(self, pipe: int) -> None:
        self.listener = pipe
        self._last_seen = float("-inf")

    @property
    def last_seen(self) -> float:
        # A command can end before the guest has looked at the pipe.
        self.allow_call()
        return self._last_seen

    def allow_call(self) -> None:
        """Read the times that the broker has written. If the pipe has closed, the broker is dead."""
        try:
            times = posix.read(self.listener, 1 << 16)
        except BlockingIOError:
            return
        if not times:
            _end_sandbox()
        (self._last_seen,) = struct.unpack("d", times[-8:])

    def kill(self, pid: int) -> None:
        posix.kill(pid, signal.SIGKILL)


def start() -> BrokerWatch:
    """Put each later command in a Landlock domain of its own, from which it cannot signal or trace the guest."""
    ruleset, pipe = map(int, posix.environ[b"APPLIANCE_CONFINED"].split())
    posix.set_inheritable(ruleset, False)
    posix.set_inheritable(pipe, False)

    def enter_domain() -> None:
        if _system_call(_LANDLOCK_RESTRICT_SELF, ruleset, 0):
            posix._exit(127)  # noqa: SLF001

    posix.register_at_fork(after_in_child=enter_domain)
    watch = BrokerWatch(pipe)
    # Without the broker no file opens. The guest must end at once, or that would look like a fault of the patch.
    signal.signal(signal.SIGIO, lambda *_: watch.allow_call())
    fcntl.fcntl(pipe, fcntl.F_SETOWN, posix.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, posix.O_NONBLOCK | posix.O_ASYNC)
    return watch


def _end_sandbox() -> None:
    """Kill our children, and the orphans that we inherit, with calls that need no broker. Then exit."""
    while True:
        for pid in map(int, filter(str.isdigit, posix.listdir("/proc"))):
            try:
                if not posix.waitpid(pid, posix.WNOHANG)[0]:
                    _system_call(_TGKILL, pid, pid, signal.SIGKILL)
            except ChildProcessError:
                continue
        try:
            posix.waitpid(-1, posix.WNOHANG)
        except ChildProcessError:
            posix._exit(1)  # noqa: SLF001


def _system_call(*arguments: int) -> int:
    function = _ctypes.dlsym(_ctypes.dlopen(None), "syscall")  # type: ignore[arg-type]
    return int(_ctypes.call_function(function, arguments))  # type: ignore[attr-defined, unused-ignore]
