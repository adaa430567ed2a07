"""The broker's sockets: a confined program can connect only to its own servers, and to the policy's Unix sockets.

The broker binds or connects a new socket, and puts it in the place of the caller's. It cannot use the caller's own,
since Docker forbids `pidfd_getfd`. So options that were set before `bind` or `connect` are lost.
"""

import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from appliance.sandbox.guest.confinement.kernel import refusal
from appliance.sandbox.guest.confinement.metadata import only_below
from appliance.sandbox.guest.confinement.request import AT_FDCWD, Request

_LOCALHOST = b"127.0.0.1"
_LONGEST_ADDRESS = 128
_LISTENING = b"0A"
_ATTEMPT_SECONDS = 0.1
"""Less than TCP waits before it tries again by itself, when the port might have another owner."""
_PATIENCE_SECONDS = 30


class _Server(NamedTuple):
    """A socket that the program has bound: its real port, and its inode."""

    port: int
    inode: int


class Loopback:
    """A private IPv4 loopback for TCP. The kernel picks each real port, so sandboxes that want the same one get on."""

    def __init__(self, socket_folders: list[str]) -> None:
        self._socket_folders = socket_folders
        self._servers: dict[int, _Server] = {}
        """Each server, by the port that it asked for and by its real one."""

    def create(self, request: Request) -> None:
        """Carry out `socket` for TCP."""
        if request.integer(2) not in (0, socket.IPPROTO_TCP):
            raise refusal(errno.EPROTONOSUPPORT)
        flags = request.integer(1)
        with _tcp_socket() as created:
            created.setblocking(not flags & socket.SOCK_NONBLOCK)
            request.finish_with(created.fileno(), flags)

    def bind(self, request: Request) -> None:
        """Carry out `bind` for TCP. Landlock judges where a Unix socket is made, and refuses TCP there."""
        family, address = _address(request)
        if family == socket.AF_UNIX:
            request.let_go_on()
            return
        wanted = _local_port(address, errno.EADDRNOTAVAIL)
        earlier = self._servers.get(wanted)
        if earlier and _is_listening(earlier):
            raise refusal(errno.EADDRINUSE)
        with _tcp_socket() as bound:
            try:
                # Tests often ask for a free port, give it back, and then expect to get it again.
                bound.bind((_LOCALHOST, earlier.port if earlier else 0))
            except OSError:
                bound.bind((_LOCALHOST, 0))
            server = _Server(bound.getsockname()[1], os.fstat(bound.fileno()).st_ino)
            request.replace(request.integer(0), bound.fileno())
        self._servers[server.port] = self._servers[wanted or server.port] = server
        request.finish()

    def connect(self, request: Request) -> None:
        """Carry out `connect` in a thread, since the server may need the broker before it accepts."""
        family, address = _address(request)
        attempt = self._connect_unix if family == socket.AF_UNIX else self._connect_tcp
        try:
            threading.Thread(target=_keep_trying, args=(attempt, request, address), daemon=True).start()
        except RuntimeError:
            raise refusal(errno.EAGAIN) from None

    def _connect_tcp(self, request: Request, address: bytes) -> None:
        server = self._servers.get(_local_port(address, errno.ENETUNREACH))
        with _tcp_socket() as client:
            client.settimeout(_ATTEMPT_SECONDS)
            # A port that the program has given back may be someone else's by now.
            if not server or not _is_listening(server):
                raise refusal(errno.ECONNREFUSED)
            client.connect((_LOCALHOST, server.port))
            request.replace(request.integer(0), client.fileno())

    def _connect_unix(self, request: Request, address: bytes) -> None:
        with socket.socket(socket.AF_UNIX) as client:
            client.setblocking(False)
            if address.startswith(b"\0"):
                # The broker's own Landlock domain keeps it from the abstract sockets of others.
                client.connect(address)
            else:
                found = request.locate(AT_FDCWD, address.partition(b"\0")[0])
                with only_below(found, self._socket_folders, errno.EACCES) as path:
                    client.connect(path)
            request.replace(request.integer(0), client.fileno())


def _keep_trying(attempt: Callable[[Request, bytes], None], request: Request, address: bytes) -> None:
    """Try to connect for as long as the server's queue is full, and answer the call."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and request.is_waiting():
        try:
            attempt(request, address)
        except (TimeoutError, BlockingIOError):
            time.sleep(0.01)
        except OSError as error:
            request.finish(error.errno or errno.EINVAL)
            return
        else:
            request.finish()
            return
    request.finish(errno.ETIMEDOUT)


def _tcp_socket() -> socket.socket:
    """Return a socket that is tied to the loopback device, even if it listens without `bind`. Only root can undo it."""
    created = socket.socket()
    created.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    # The program's own wish for this is lost, and on loopback it costs nothing.
    created.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return created


def _address(request: Request) -> tuple[int, bytes]:
    """Return the family of the address in a call to `bind` or `connect`, and the rest of it."""
    size = request.integer(2)
    if not 2 <= size <= _LONGEST_ADDRESS:
        raise refusal(errno.EINVAL)
    address = request.memory(1, size)
    (family,) = struct.unpack_from("H", address)
    if family not in (socket.AF_UNIX, socket.AF_INET):
        raise refusal(errno.EAFNOSUPPORT)
    return family, address[2:]


def _local_port(address: bytes, error_number: int) -> int:
    """Return the port of an IPv4 address. Raises the errno unless the host is 0.0.0.0 or on loopback."""
    host = address[2:6]
    if host != bytes(4) and not host.startswith(b"\x7f"):
        raise refusal(error_number)
    return int.from_bytes(address[:2])


def _is_listening(server: _Server) -> bool:
    # A reading can miss a socket if another one closes meanwhile.
    return _is_listed(server) or _is_listed(server)


def _is_listed(server: _Server) -> bool:
    with open("/proc/self/net/tcp", "rb") as table:
        table.readline()
        for fields in map(bytes.split, table):
            # The kernel lists the listening sockets first.
            if fields[3] != _LISTENING:
                break
            if int(fields[9]) == server.inode:
                return True
    return False
