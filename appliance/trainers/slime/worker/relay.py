"""Relays requests from a Unix socket, which the supervisor can reach, to engines that listen only on loopback.

On one machine the socket leads to Slime's router. In a cluster each engine has a proxy on its node's address, which
accepts only those who know the run's secret, and the routing is done here.
"""

import asyncio
import hmac
import re
import secrets
import socket
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connect = Callable[[], Awaitable[Streams]]

_PROOF_BYTES = 32
_PROOF_SECONDS = 30
_REMEMBERED_EPISODES = 1 << 15
_ROUTING_KEY = re.compile(rb"(?im)^x-smg-routing-key:(.*)$")


def start_relay(path: str, ports: Sequence[int]) -> None:
    """Serve the Unix socket `path`, and forward each request to one of the loopback `ports`.

    An episode stays with one port, whose engine has its prefix cached. A new episode gets the least busy one.
    """
    open_requests = dict.fromkeys(ports, 0)
    port_of_episode: OrderedDict[bytes, int] = OrderedDict()

    def choose_port(routing_key: bytes) -> int:
        port = port_of_episode.pop(routing_key, None)
        if port is None:
            port = min(open_requests, key=open_requests.__getitem__)
            # Move it to the end, so that equally busy ports take turns.
            open_requests[port] = open_requests.pop(port)
        port_of_episode[routing_key] = port
        if len(port_of_episode) > _REMEMBERED_EPISODES:
            port_of_episode.popitem(last=False)
        return port

    async def route(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            head = await reader.readuntil(b"\r\n\r\n")
            port = choose_port(b"".join(_ROUTING_KEY.findall(head)))
            open_requests[port] += 1
            try:
                await _forward(partial(asyncio.open_connection, "127.0.0.1", port), reader, writer, head)
            finally:
                open_requests[port] -= 1

    _serve_in_thread(asyncio.start_unix_server(route, path, backlog=4096))


def start_auth_proxy(host: str, port: int, secret: bytes) -> int:
    """Start a proxy on `host` that leads to `port` on loopback, and return the proxy's port.

    A client must first answer a challenge with its HMAC, so the secret itself never crosses the network.
    """

    async def authenticate(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, TimeoutError):
            challenge = secrets.token_bytes(_PROOF_BYTES)
            writer.write(challenge)
            proof = await asyncio.wait_for(reader.readexactly(_PROOF_BYTES), _PROOF_SECONDS)
            if hmac.compare_digest(proof, hmac.digest(secret, challenge, "sha256")):
                await _forward(partial(asyncio.open_connection, "127.0.0.1", port), reader, writer)

    return _listen(authenticate, host)


def connect_auth_proxy(host: str, proxy_port: int, secret: bytes) -> int:
    """Start the client's side of `start_auth_proxy`, and return a loopback port that leads through that proxy."""

    async def connect() -> Streams:
        reader, writer = await asyncio.open_connection(host, proxy_port)
        challenge = await asyncio.wait_for(reader.readexactly(_PROOF_BYTES), _PROOF_SECONDS)
        writer.write(hmac.digest(secret, challenge, "sha256"))
        return reader, writer

    return _listen(partial(_forward, connect), "127.0.0.1")


def _listen(handler: Callable[..., Awaitable[None]], host: str) -> int:
    """Serve a free port on `host`, and return its number."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    _serve_in_thread(asyncio.start_server(handler, sock=listener, backlog=4096))
    return int(listener.getsockname()[1])


def _serve_in_thread(start_server: Coroutine[Any, Any, object]) -> None:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(start_server, loop).result()


async def _forward(
    connect: Connect, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, head: bytes = b""
) -> None:
    """Connect upstream, send `head`, and then copy in both directions.

    When either side hangs up, so does the other. That is how a generation is cancelled.
    """
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError, TimeoutError):
        upstream_reader, upstream_writer = await connect()
        upstream_writer.write(head)
        await asyncio.gather(_copy(reader, upstream_writer), _copy(upstream_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()
