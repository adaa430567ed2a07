"""The part of the guest that sees when the sandbox's own processes send a deadly signal.

An exit status does not say who killed a command. So a seccomp filter makes the kernel tell the guest of each system
call that can end a process, and the guest lets the call go on. It needs Linux 5.5.
"""

import _ctypes
import _struct as struct  # type: ignore[import-not-found, unused-ignore]
import fcntl
import posix
import time

_SIGKILL, _SIGTERM, _RLIMIT_CPU = 9, 15, 0
# The audit number of each machine, and its numbers for seccomp, kill, tkill, pidfd_send_signal, setrlimit, prlimit64.
_MACHINES = {
    "x86_64": (0xC000003E, 317, 62, 200, 424, 160, 302),
    "aarch64": (0xC00000B7, 277, 129, 130, 424, 164, 261),
}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL, _MACHINE, _FIRST, _SECOND, _THIRD, _THIRD_HIGH = 0, 4, 16, 24, 32, 36
_ALLOW, _NOTIFY = 0x7FFF_0000, 0x7FC0_0000
_SET_FILTER, _WITH_LISTENER_AND_NO_SLOWDOWN = 1, 8 | 4
_RECEIVE, _SEND, _GO_ON = 0xC050_2100, 0xC018_2101, 1
_OURS = 0x5AFE_C0DE
"""kill takes two arguments. With this as a third, the guest's own call passes, since nobody else could let it go on."""


class SignalWatch:
    def __init__(self) -> None:
        """Raises `OSError` where the kernel cannot do it."""
        machine = posix.uname()
        version = tuple(int(part) for part in machine.release.replace("-", ".").split(".")[:2])
        if machine.machine not in _MACHINES or version < (5, 5):
            raise OSError("The kernel cannot report signals.")
        audit, seccomp, self._kill, tkill, pidfd, setrlimit, prlimit = _MACHINES[machine.machine]
        deadly = (_SIGKILL, _SIGTERM)
        rules = [({_CALL: self._kill, _THIRD: _OURS}, _ALLOW)]
        rules += [({_CALL: call, _SECOND: each}, _NOTIFY) for call in (self._kill, tkill, pidfd) for each in deadly]
        # The kernel enforces a limit on processor time with SIGKILL. Asking for the limit sets none.
        rules += [({_CALL: prlimit, _THIRD: 0, _THIRD_HIGH: 0}, _ALLOW)]
        rules += [({_CALL: prlimit, _SECOND: _RLIMIT_CPU}, _NOTIFY), ({_CALL: setrlimit, _FIRST: _RLIMIT_CPU}, _NOTIFY)]
        program = b"".join(_rule({_MACHINE: audit, **values}, action) for values, action in rules) + _rule({}, _ALLOW)
        # CPython keeps the bytes at the end of their object.
        header = struct.pack("HP", len(program) // 8, id(program) + bytes.__basicsize__ - 1)
        self.listener = _system_call(seccomp, _SET_FILTER, _WITH_LISTENER_AND_NO_SLOWDOWN, header)
        if self.listener < 0:
            raise OSError("The kernel cannot report signals.")
        self.last_seen = float("-inf")

    def let_pass(self) -> None:
        """Note the call that waits, and let it go on."""
        self.last_seen = time.monotonic()
        notice = bytearray(80)
        try:
            fcntl.ioctl(self.listener, _RECEIVE, notice)
            fcntl.ioctl(self.listener, _SEND, notice[:8] + struct.pack("qiI", 0, 0, _GO_ON))
        except OSError:
            # The caller was itself interrupted meanwhile.
            return

    def kill(self, pid: int) -> None:
        _system_call(self._kill, pid, _SIGKILL, _OURS)


def _rule(values: dict[int, int], action: int) -> bytes:
    """Classic BPF that returns `action` if each field of the call has its value, and otherwise goes to the next."""
    steps = []
    for done, (field, value) in enumerate(values.items(), 1):
        steps += [(_LOAD, 0, 0, field), (_JUMP_IF_EQUAL, 0, 2 * (len(values) - done) + 1, value)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, action)])


def _system_call(*arguments: int | bytes) -> int:
    function = _ctypes.dlsym(_ctypes.dlopen(None), "syscall")  # type: ignore[arg-type]
    return int(_ctypes.call_function(function, arguments))  # type: ignore[attr-defined, unused-ignore]
