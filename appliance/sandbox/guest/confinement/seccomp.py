"""The seccomp filter: which system calls go on, which are refused, and which the broker decides.

Calls newer than `rseq` are refused unless they are named here, so a new kernel opens nothing by itself.
"""

import ctypes
import errno
import os
import signal
import socket
import struct
from typing import NamedTuple

from appliance.sandbox.guest.confinement.kernel import Call, system_call

# The instructions of classic BPF.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_GREATER = 0x25
_RETURN = 0x06
# The results of a filter.
_ALLOW = 0x7FFF_0000
_ASK_BROKER = 0x7FC0_0000
_ERRNO = 0x0005_0000
_ABSENT = _ERRNO | errno.ENOSYS
_FORBIDDEN = _ERRNO | errno.EPERM
_DO_NOTHING = _ERRNO | 0
# Offsets in the kernel's `struct seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_ARGUMENTS = 16

_X86_64 = 0xC000003E
_SET_FILTER = 1
_NO_SLOWDOWN = 1 << 2
_NEW_LISTENER = 1 << 3
_WAIT_KILLABLE = 1 << 5
_CLONE_UNTRACED = 0x0080_0000
_CLONE_NEWUSER = 0x1000_0000
_SOCKET_TYPE = 0xF
_MSG_FASTOPEN = 0x2000_0000
_IOCTL_TYPE = 0xFF00
_TERMINAL_IOCTLS = 0x5400
_IOPRIO_WHO_PROCESS = 1
RLIMIT_CPU = 0

_SHARED_WITH_THE_HOST = (
    *(Call.SHMGET, Call.SHMAT, Call.SHMCTL),
    *(Call.SEMGET, Call.SEMOP, Call.SEMCTL, Call.SEMTIMEDOP),
    *(Call.MSGGET, Call.MSGSND, Call.MSGRCV, Call.MSGCTL, Call.MQ_OPEN, Call.MQ_UNLINK),
    *(Call.ADD_KEY, Call.REQUEST_KEY, Call.KEYCTL),
    *(Call.SYSLOG, Call.BPF, Call.PERF_EVENT_OPEN, Call.USERFAULTFD, Call.QUOTACTL, Call.USELIB, Call.SETNS),
    # These would watch or name files that Landlock hides.
    *(Call.INOTIFY_INIT, Call.INOTIFY_INIT1, Call.FANOTIFY_INIT, Call.NAME_TO_HANDLE_AT, Call.OPEN_BY_HANDLE_AT),
)
_NEW_AND_HARMLESS = (
    *(Call.PIDFD_SEND_SIGNAL, Call.PIDFD_OPEN, Call.CLOSE_RANGE, Call.EPOLL_PWAIT2),
    *(Call.LANDLOCK_CREATE_RULESET, Call.LANDLOCK_ADD_RULE, Call.LANDLOCK_RESTRICT_SELF),
)


class _Test(NamedTuple):
    """A test that 32 bits of the call's data have `value` under `mask`."""

    offset: int
    value: int
    mask: int = 0xFFFF_FFFF


def install_filter(network: bool) -> int:
    """Install the filter for good, and return the descriptor on which the broker hears its calls."""
    program = _compile(network)
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return system_call(Call.SECCOMP, _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE | _NO_SLOWDOWN, header)


def _compile(network: bool) -> bytes:
    """Compile the filter. The first rule that matches decides."""
    steps = [
        # The calls of 32-bit programs have other numbers.
        _step(_LOAD, _ARCHITECTURE),
        _step(_JUMP_IF_EQUAL, _X86_64, if_true=1),
        _step(_RETURN, _ABSENT),
        *_file_rules(),
        *_socket_rules(network),
        *_process_rules(),
        *(_rule(call, _ABSENT) for call in _SHARED_WITH_THE_HOST),
        *(_rule(call, _ALLOW) for call in _NEW_AND_HARMLESS),
        _step(_LOAD, _NUMBER),
        _step(_JUMP_IF_GREATER, Call.RSEQ, if_false=1),
        _step(_RETURN, _ABSENT),
        _step(_RETURN, _ALLOW),
    ]
    return b"".join(steps)


def _file_rules() -> list[bytes]:
    # Only a plain opening for reading can be of a file in /proc that the broker serves.
    not_plain = os.O_ACCMODE | os.O_DIRECTORY | os.O_PATH
    changes = (Call.CHMOD, Call.FCHMOD, Call.FCHMODAT, Call.UTIME, Call.UTIMES, Call.FUTIMESAT, Call.UTIMENSAT)
    return [
        _rule(Call.OPEN, _ASK_BROKER, _argument(1, 0, not_plain)),
        _rule(Call.OPENAT, _ASK_BROKER, _argument(2, 0, not_plain)),
        # This is how proot creates its loader.
        _rule(Call.OPENAT, _ASK_BROKER, _argument(2, os.O_RDWR | os.O_CREAT | os.O_EXCL)),
        *(_rule(call, _ASK_BROKER) for call in changes),
        # All files have one owner, and programs that think they are root expect no error.
        *(_rule(call, _DO_NOTHING) for call in (Call.CHOWN, Call.FCHOWN, Call.LCHOWN, Call.FCHOWNAT)),
        *(_rule(call, _ERRNO | errno.EOPNOTSUPP) for call in range(Call.SETXATTR, Call.FREMOVEXATTR + 1)),
        # A file system's ioctls can change a file that is open only for reading.
        _rule(Call.IOCTL, _ALLOW, _argument(1, _TERMINAL_IOCTLS, _IOCTL_TYPE)),
        _rule(Call.IOCTL, _ERRNO | errno.ENOTTY),
    ]


def _socket_rules(network: bool) -> list[bytes]:
    unix = _argument(0, socket.AF_UNIX)
    stream = _argument(1, socket.SOCK_STREAM, _SOCKET_TYPE)
    # A datagram socket can send to any address without `connect`, even if it is one of a pair.
    rules = [
        _rule(Call.SOCKETPAIR, _ALLOW, unix, stream),
        _rule(Call.SOCKETPAIR, _ALLOW, unix, _argument(1, socket.SOCK_SEQPACKET, _SOCKET_TYPE)),
        _rule(Call.SOCKETPAIR, _FORBIDDEN),
    ]
    if network:
        families = (socket.AF_INET, socket.AF_INET6)
        rules += [_rule(Call.SOCKET, _ALLOW, _argument(0, family)) for family in families]
    else:
        rules += [
            _rule(Call.SOCKET, _ALLOW, unix, stream),
            _rule(Call.SOCKET, _ASK_BROKER, _argument(0, socket.AF_INET), stream),
            _rule(Call.SOCKET, _FORBIDDEN, _argument(0, socket.AF_INET)),
            _rule(Call.BIND, _ASK_BROKER),
            _rule(Call.CONNECT, _ASK_BROKER),
            # TCP Fast Open connects as it sends.
            *(
                _rule(call, _ERRNO | errno.EOPNOTSUPP, _has_flag(position, _MSG_FASTOPEN))
                for call, position in ((Call.SENDTO, 3), (Call.SENDMSG, 2), (Call.SENDMMSG, 3))
            ),
        ]
    return [*rules, _rule(Call.SOCKET, _FORBIDDEN, unix), _rule(Call.SOCKET, _ERRNO | errno.EAFNOSUPPORT)]


def _process_rules() -> list[bytes]:
    rules = [
        _rule(Call.CLONE, _FORBIDDEN, _has_flag(0, _CLONE_UNTRACED)),
        _rule(Call.CLONE, _FORBIDDEN, _has_flag(0, _CLONE_NEWUSER)),
        _rule(Call.UNSHARE, _FORBIDDEN, _has_flag(0, _CLONE_NEWUSER)),
        # If the broker died, a listener of the program's own could let the broker's calls go on.
        _rule(Call.SECCOMP, _FORBIDDEN, _has_flag(1, _NEW_LISTENER)),
        _rule(Call.KILL, _ASK_BROKER, _argument(1, signal.SIGSTOP)),
        _rule(Call.SETRLIMIT, _ASK_BROKER, _argument(0, RLIMIT_CPU)),
        # Without a new limit, the call only reads.
        _rule(Call.PRLIMIT, _ALLOW, _argument(2, 0), _Test(_ARGUMENTS + 2 * 8 + 4, 0)),
        _rule(Call.PRLIMIT, _ASK_BROKER),
    ]
    for call in (Call.KILL, Call.TKILL, Call.PIDFD_SEND_SIGNAL):
        rules += [_rule(call, _ASK_BROKER, _argument(1, number)) for number in (signal.SIGKILL, signal.SIGTERM)]
    for call in (Call.SCHED_SETPARAM, Call.SCHED_SETSCHEDULER, Call.SCHED_SETAFFINITY, Call.SCHED_SETATTR):
        rules.append(_rule(call, _ASK_BROKER))
    for call, one_process in ((Call.SETPRIORITY, os.PRIO_PROCESS), (Call.IOPRIO_SET, _IOPRIO_WHO_PROCESS)):
        rules += [_rule(call, _ASK_BROKER, _argument(0, one_process)), _rule(call, _FORBIDDEN)]
    return rules


def _argument(position: int, value: int, mask: int = 0xFFFF_FFFF) -> _Test:
    """Test the low half of an argument, which is all that the kernel reads of an `int`."""
    return _Test(_ARGUMENTS + 8 * position, value, mask)


def _has_flag(position: int, flag: int) -> _Test:
    return _argument(position, flag, flag)


def _rule(call: int, result: int, *tests: _Test) -> bytes:
    """Compile a rule that returns `result` for `call` if all tests hold, and otherwise goes to the next rule."""
    program = _step(_RETURN, result)
    for test in reversed([_Test(_NUMBER, call), *tests]):
        jump = _step(_JUMP_IF_EQUAL, test.value, if_false=len(program) // 8)
        program = _step(_LOAD, test.offset) + _step(_AND, test.mask) + jump + program
    return program


def _step(instruction: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", instruction, if_true, if_false, operand)
