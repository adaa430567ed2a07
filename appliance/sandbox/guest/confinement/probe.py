"""Checks that this kernel really confines: each attempt must work without the confinement, and fail within it.

The attempts are aimed only at a file, servers and a process that the probe sets up itself.
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack

from appliance.sandbox.guest.confinement.broker import run_confined
from appliance.sandbox.guest.confinement.policy import Policy

_Attempts = dict[str, Callable[[], object]]


def main() -> None:
    """Probe in the empty folder that the argument names. The exit status is 0 only if the confinement holds."""
    os.chdir(sys.argv[1])
    os.mkdir("inside")
    with ExitStack() as servers:
        try:
            attempts = _set_up_attempts(servers)
            if failed := sorted(attempts.keys() - set(_succeeding(attempts))):
                sys.exit(f"Even an unconfined process cannot {', '.join(failed)}.")
            policy = Policy(writable=[os.path.realpath("inside")], readable=[], listable=[], sockets=[])
            run_confined(policy, lambda: _check_confined(attempts))
        except OSError as error:
            sys.exit(f"The confinement cannot be set up: {error}")


def _set_up_attempts(servers: ExitStack) -> _Attempts:
    """Create what a confined process must not reach, and return each way to reach it."""
    with open("outside", "w"):
        pass
    tcp = servers.enter_context(socket.create_server(("127.0.0.1", 0)))
    udp = servers.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    udp.bind(("127.0.0.1", 0))
    named = servers.enter_context(socket.create_server("socket", family=socket.AF_UNIX))
    abstract = servers.enter_context(socket.create_server("", family=socket.AF_UNIX))
    process = os.getpid()
    priority = os.getpriority(os.PRIO_PROCESS, process)
    return {
        "read a file outside": lambda: os.close(os.open("outside", os.O_RDONLY)),
        "write a file outside": lambda: os.close(os.open("outside", os.O_WRONLY)),
        "truncate a file outside": lambda: os.truncate("outside", 0),
        "list a folder outside": lambda: os.listdir("."),
        "change the mode of a file outside": lambda: os.chmod("outside", 0o600),
        "change the times of a file outside": lambda: os.utime("outside"),
        "connect over TCP": lambda: _connect(tcp),
        "send over UDP": lambda: _connect(udp),
        "connect to a Unix socket": lambda: _connect(named),
        "connect to an abstract socket": lambda: _connect(abstract),
        "signal another process": lambda: os.kill(process, 0),
        "change another process's priority": lambda: os.setpriority(os.PRIO_PROCESS, process, priority),
        "read another process's command line": lambda: os.close(os.open(f"/proc/{process}/cmdline", os.O_RDONLY)),
        "follow another process's links": lambda: os.readlink(f"/proc/{process}/cwd"),
    }


def _connect(server: socket.socket) -> None:
    with socket.socket(server.family, server.type) as client:
        client.connect(server.getsockname())


def _succeeding(attempts: _Attempts) -> list[str]:
    names = []
    for name, attempt in attempts.items():
        try:
            attempt()
        except OSError:
            continue
        names.append(name)
    return names


def _check_confined(attempts: _Attempts) -> None:
    """Raise unless every attempt fails, while the broker serves what is allowed."""
    if succeeded := _succeeding(attempts):
        raise OSError(f"It can still {', '.join(succeeded)}.")
    os.chmod("inside", 0o700)
    with socket.create_server(("127.0.0.1", 0)) as own:
        _connect(own)
