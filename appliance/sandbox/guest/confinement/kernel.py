"""Raw system calls, and their numbers on x86_64. The bundle that runs this package has only the standard library."""

import ctypes
import os
from enum import IntEnum

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long


class Call(IntEnum):
    """The system calls that the confinement makes, checks or refuses."""

    OPEN = 2
    IOCTL = 16
    SHMGET = 29
    SHMAT = 30
    SHMCTL = 31
    SOCKET = 41
    CONNECT = 42
    SENDTO = 44
    SENDMSG = 46
    BIND = 49
    SOCKETPAIR = 53
    CLONE = 56
    KILL = 62
    SEMGET = 64
    SEMOP = 65
    SEMCTL = 66
    MSGGET = 68
    MSGSND = 69
    MSGRCV = 70
    MSGCTL = 71
    CHMOD = 90
    FCHMOD = 91
    CHOWN = 92
    FCHOWN = 93
    LCHOWN = 94
    SYSLOG = 103
    CAPSET = 126
    UTIME = 132
    USELIB = 134
    SETPRIORITY = 141
    SCHED_SETPARAM = 142
    SCHED_SETSCHEDULER = 144
    PRCTL = 157
    SETRLIMIT = 160
    QUOTACTL = 179
    SETXATTR = 188
    FREMOVEXATTR = 199
    TKILL = 200
    SCHED_SETAFFINITY = 203
    SEMTIMEDOP = 220
    UTIMES = 235
    MQ_OPEN = 240
    MQ_UNLINK = 241
    ADD_KEY = 248
    REQUEST_KEY = 249
    KEYCTL = 250
    IOPRIO_SET = 251
    INOTIFY_INIT = 253
    OPENAT = 257
    FCHOWNAT = 260
    FUTIMESAT = 261
    FCHMODAT = 268
    UNSHARE = 272
    UTIMENSAT = 280
    INOTIFY_INIT1 = 294
    PERF_EVENT_OPEN = 298
    FANOTIFY_INIT = 300
    PRLIMIT = 302
    NAME_TO_HANDLE_AT = 303
    OPEN_BY_HANDLE_AT = 304
    SENDMMSG = 307
    SETNS = 308
    PROCESS_VM_READV = 310
    SCHED_SETATTR = 314
    SECCOMP = 317
    BPF = 321
    USERFAULTFD = 323
    RSEQ = 334
    PIDFD_SEND_SIGNAL = 424
    PIDFD_OPEN = 434
    CLOSE_RANGE = 436
    EPOLL_PWAIT2 = 441
    LANDLOCK_CREATE_RULESET = 444
    LANDLOCK_ADD_RULE = 445
    LANDLOCK_RESTRICT_SELF = 446


def system_call(call: Call, *arguments: int | bytes | None) -> int:
    """Make a system call, and return its result. Missing arguments are 0, and a failure raises `OSError`."""
    padded = (call, *arguments, 0, 0, 0, 0, 0, 0)[:7]
    result = _LIBC.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in padded))
    if result < 0:
        raise refusal(ctypes.get_errno())
    return int(result)


def refusal(number: int) -> OSError:
    """Return the error that has this errno."""
    return OSError(number, os.strerror(number))
