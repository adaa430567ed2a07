"""The part of the guest that carries connections from a loopback port to the gateway's Unix socket.

It runs in the guest's own loop: as a process, it would fall to the first `pkill python`.
"""

import _socket
import os
import select

_CHUNK = 1 << 16
_MAX_SOCKETS = 512  # `select` takes no descriptor above 1023.


class Relay:
    """A forwarder from a loopback port to the Unix socket `target`. Each connection has two ends, which are peers."""

    def __init__(self, target: bytes) -> None:
        self._target = target
        self._listener = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
        # Some runtimes share the host's network, so the kernel chooses the port.
        self._listener.bind((b"127.0.0.1", 0))
        self._listener.listen(128)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._peers: dict[int, int] = {}
        self._unsent: dict[int, bytes] = {}

    def wait(self, watched: list[int], seconds: float) -> list[int]:
        """Wait as `select` does for `watched`, and forward the data that is ready."""
        # An end is read only when its peer has taken all, so nothing piles up and nothing is lost at a close.
        sources = [end for end, peer in self._peers.items() if peer not in self._unsent]
        if len(self._peers) < _MAX_SOCKETS:
            sources.append(self._listener.fileno())
        readable, writable, _ = select.select([*watched, *sources], list(self._unsent), [], seconds)
        for end in writable:
            self._send(end, self._unsent.pop(end))
        for end in readable:
            if end in self._peers:
                self._receive(end)
        if self._listener.fileno() in readable:
            self._accept()
        return readable

    def close(self) -> None:
        self._listener.close()
        for end in self._peers:
            os.close(end)

    def _accept(self) -> None:
        try:
            inner = _socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]  # noqa: SLF001
            inner.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
            outer = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
            outer.connect(self._target)
        except OSError:
            return
        inner.setblocking(False)
        outer.setblocking(False)
        inner_end = inner.detach()
        outer_end = outer.detach()
        self._peers[inner_end] = outer_end
        self._peers[outer_end] = inner_end

    def _receive(self, end: int) -> None:
        try:
            data = os.read(end, _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._send(self._peers[end], data)
            return
        for descriptor in (end, self._peers[end]):
            del self._peers[descriptor]
            self._unsent.pop(descriptor, None)
            os.close(descriptor)

    def _send(self, end: int, data: bytes) -> None:
        try:
            data = data[os.write(end, data) :]
        except BlockingIOError:
            pass
        except OSError:
            # The other side has closed, but its last answer may still wait to be read.
            return
        if data:
            self._unsent[end] = data
