"""The broker: it starts a confined child, and answers the system calls that the seccomp filter hands over."""

import errno
import json
import os
import select
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from appliance.sandbox.guest.confinement import landlock
from appliance.sandbox.guest.confinement.kernel import Call, system_call
from appliance.sandbox.guest.confinement.loopback import Loopback
from appliance.sandbox.guest.confinement.metadata import change_mode, change_times
from appliance.sandbox.guest.confinement.opening import open_file
from appliance.sandbox.guest.confinement.policy import Policy
from appliance.sandbox.guest.confinement.processes import GuestTraced, Processes, end_children
from appliance.sandbox.guest.confinement.request import Request, speed_up
from appliance.sandbox.guest.confinement.seccomp import install_filter

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x2008_0522

_Handler = Callable[[Request], None]


def main() -> None:
    """Run a command confined. The arguments are the policy's fields in JSON, and then the command."""
    policy = Policy(*json.loads(sys.argv[1]))
    command = sys.argv[2:]
    run_confined(policy, lambda: os.execv(command[0], command))


def run_confined(policy: Policy, work: Callable[[], object]) -> NoReturn:
    """Call `work` in a confined child, and exit with its status once all that it started has been ended.

    The child inherits two descriptors for guest/confined.py, which the variable APPLIANCE_CONFINED names.
    """
    if os.geteuid() == 0:
        raise PermissionError("Root owns too much of the machine to be confined.")
    _give_up_privileges()
    # The broker acts for the child, so it can reach little more: only /proc and TCP.
    own_ruleset = landlock.create_ruleset(policy._replace(readable=[*policy.readable, "/proc"], network=True))
    ruleset = landlock.create_ruleset(policy)
    signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    our_end, childs_end = socket.socketpair()
    landlock.enforce(own_ruleset)
    child = os.fork()
    if not child:
        _become_child(policy, work, ruleset, signal_reader, childs_end)
    try:
        childs_end.close()
        # A child that could not be confined sends no listener.
        for listener in socket.recv_fds(our_end, 1, 1)[1]:
            _serve(listener, child, _handlers(policy, Processes(child, signal_writer)))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except GuestTraced:
        os.write(2, b"A command tried to trace the sandbox's guest.\n")
        status = 1
    finally:
        end_children()
    # A thread that outlived a normal exit would need libgcc, which the confinement hides.
    os._exit(status if status >= 0 else 128 - status)


def _give_up_privileges() -> None:
    # If the machine runs out of memory, the kernel takes a sandbox before the trainer.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    system_call(Call.PRCTL, _PR_SET_NO_NEW_PRIVS, 1)
    system_call(Call.PRCTL, _PR_SET_CHILD_SUBREAPER, 1)
    system_call(Call.CAPSET, struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def _become_child(
    policy: Policy, work: Callable[[], object], ruleset: int, signal_reader: int, broker: socket.socket
) -> None:
    """Confine this process, send the broker the filter's listener, and work. This never returns."""
    try:
        landlock.enforce(ruleset)
        listener = install_filter(policy.network)
        broker.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)
        os.set_inheritable(ruleset, True)
        os.set_inheritable(signal_reader, True)
        os.environ["APPLIANCE_CONFINED"] = f"{ruleset} {signal_reader}"
        work()
        os._exit(0)
    except OSError as error:
        os.write(2, f"The confined process failed: {error}\n".encode())
    finally:
        os._exit(1)


def _handlers(policy: Policy, processes: Processes) -> dict[int, _Handler]:
    """Return the handler of each call that the filter hands over. A handler answers it, or raises its errno."""
    loopback = Loopback([*policy.writable, *policy.sockets])
    scheduling = (Call.SCHED_SETPARAM, Call.SCHED_SETSCHEDULER, Call.SCHED_SETAFFINITY, Call.SCHED_SETATTR)
    groups: dict[tuple[Call, ...], _Handler] = {
        (Call.OPEN, Call.OPENAT): partial(open_file, processes=processes, loader_folder=policy.loader_folder),
        (Call.CHMOD, Call.FCHMOD, Call.FCHMODAT): partial(change_mode, writable=policy.writable),
        (Call.UTIME, Call.UTIMES, Call.FUTIMESAT, Call.UTIMENSAT): partial(change_times, writable=policy.writable),
        (Call.SOCKET,): loopback.create,
        (Call.BIND,): loopback.bind,
        (Call.CONNECT,): loopback.connect,
        (Call.KILL, Call.TKILL, Call.PIDFD_SEND_SIGNAL, Call.SETRLIMIT): processes.watch_signal,
        (Call.PRLIMIT, Call.SETPRIORITY, Call.IOPRIO_SET, *scheduling): processes.change,
    }
    return {call: handler for calls, handler in groups.items() for call in calls}


def _serve(listener: int, child: int, handlers: dict[int, _Handler]) -> None:
    """Answer calls until the child ends."""
    speed_up(listener)
    child_ended = system_call(Call.PIDFD_OPEN, child)
    events = select.poll()
    events.register(listener, select.POLLIN)
    events.register(child_ended, select.POLLIN)
    while events.poll() == [(listener, select.POLLIN)]:
        try:
            request = Request(listener)
        except FileNotFoundError:
            continue
        try:
            handlers[request.call](request)
        except OSError as error:
            request.finish(error.errno or errno.EINVAL)
        except struct.error:
            request.finish(errno.EINVAL)
