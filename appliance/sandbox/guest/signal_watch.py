"""The part of the guest that sees when the sandbox's own processes send a deadly signal.

An exit status does not say who killed a command. So a seccomp filter makes the kernel tell the guest of each system
call that can end a process, and the guest lets the call go on. It needs Linux 5.5.
"""

import _ctypes
import _struct as struct  # type: ignore[import-not-found, unused-ignore]
import fcntl
import posix
import time

_SIGKILL = 9
_SIGTERM = 15
_RLIMIT_CPU = 0
# The audit number of each machine, and its numbers for seccomp, kill, tkill, pidfd_send_signal, setrlimit, prlimit64.
_MACHINES = {
    "x86_64": (0xC000003E, 317, 62, 200, 424, 160, 302),
    "aarch64": (0xC00000B7, 277, 129, 130, 424, 164, 261),
}
# The instructions of classic BPF.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
# Offsets in the kernel's `struct seccomp_data`.
_CALL_NUMBER = 0
_ARCHITECTURE = 4
_ARG_1 = 16
_ARG_2 = 24
_ARG_3 = 32
_ARG_3_HIGH = 36
# The results of a filter.
_ALLOW = 0x7FFF_0000
_NOTIFY = 0x7FC0_0000
# The operation and the flags of the seccomp call.
_SET_FILTER = 1
_WITH_LISTENER_AND_NO_SLOWDOWN = 8 | 4
# The listener's ioctls, and the flag that lets a call go on.
_RECEIVE = 0xC050_2100
_SEND = 0xC018_2101
_CONTINUE = 1
_OWN_KILL_MARK = 0x5AFE_C0DE
"""A third argument that exempts the guest's own `kill` from the filter, since nobody else could let it go on."""


class SignalWatch:
    """A seccomp filter that reports deadly signals. `listener` is readable while a call waits for `allow_call`."""

    def __init__(self) -> None:
        """Install the filter. Raises `OSError` if the kernel does not support it."""
        machine = posix.uname()
        version = tuple(int(part) for part in machine.release.replace("-", ".").split(".")[:2])
        if machine.machine not in _MACHINES or version < (5, 5):
            raise OSError("The kernel cannot report signals.")
        audit, seccomp, self._kill, tkill, pidfd, setrlimit, prlimit = _MACHINES[machine.machine]
        rules = [({_CALL_NUMBER: self._kill, _ARG_3: _OWN_KILL_MARK}, _ALLOW)]
        for call in (self._kill, tkill, pidfd):
            rules += [({_CALL_NUMBER: call, _ARG_2: signal}, _NOTIFY) for signal in (_SIGKILL, _SIGTERM)]
        # The kernel enforces a limit on processor time with SIGKILL. A call that only reads the limit is harmless.
        rules += [
            ({_CALL_NUMBER: prlimit, _ARG_3: 0, _ARG_3_HIGH: 0}, _ALLOW),
            ({_CALL_NUMBER: prlimit, _ARG_2: _RLIMIT_CPU}, _NOTIFY),
            ({_CALL_NUMBER: setrlimit, _ARG_1: _RLIMIT_CPU}, _NOTIFY),
        ]
        program = b"".join(_rule({_ARCHITECTURE: audit, **values}, action) for values, action in rules)
        program += _rule({}, _ALLOW)
        # CPython keeps the bytes at the end of their object.
        header = struct.pack("HP", len(program) // 8, id(program) + bytes.__basicsize__ - 1)
        self.listener = _system_call(seccomp, _SET_FILTER, _WITH_LISTENER_AND_NO_SLOWDOWN, header)
        if self.listener < 0:
            raise OSError("The kernel cannot report signals.")
        self.last_seen = float("-inf")

    def allow_call(self) -> None:
        """Note the call that waits, and let it go on."""
        self.last_seen = time.monotonic()
        notice = bytearray(80)
        try:
            fcntl.ioctl(self.listener, _RECEIVE, notice)
            fcntl.ioctl(self.listener, _SEND, notice[:8] + struct.pack("qiI", 0, 0, _CONTINUE))
        except OSError:
            # The caller was itself interrupted meanwhile.
            return

    def kill(self, pid: int) -> None:
        _system_call(self._kill, pid, _SIGKILL, _OWN_KILL_MARK)


def _rule(values: dict[int, int], action: int) -> bytes:
    """Compile classic BPF that returns `action` if each field has its value, and otherwise goes to the next rule."""
    steps = []
    for done, (field, value) in enumerate(values.items(), 1):
        steps += [(_LOAD, 0, 0, field), (_JUMP_IF_EQUAL, 0, 2 * (len(values) - done) + 1, value)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, action)])


def _system_call(*arguments: int | bytes) -> int:
    function = _ctypes.dlsym(_ctypes.dlopen(None), "syscall")  # type: ignore[arg-type]
    return int(_ctypes.call_function(function, arguments))  # type: ignore[attr-defined, unused-ignore]
