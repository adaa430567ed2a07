"""Brings engines to a Unix socket, which the supervisor can reach. Engines themselves listen only on loopback.

On one machine the socket leads to Slime's router. In a cluster each engine has a door on its node's address, which
opens only for the run's secret, and the routing is done here.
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

_PROOF_BYTES, _PROOF_SECONDS = 32, 30
_REMEMBERED_EPISODES = 1 << 15
_ROUTING_KEY = re.compile(rb"(?im)^x-smg-routing-key:(.*)$")


def start_relay(path: str, ports: Sequence[int]) -> None:
    """An episode stays with one of the loopback `ports`, which has its prefix cached. A new one gets the least busy."""
    busy, homes = dict.fromkeys(ports, 0), OrderedDict[bytes, int]()

    async def route(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            head = await reader.readuntil(b"\r\n\r\n")
            key = b"".join(_ROUTING_KEY.findall(head))
            if not (port := homes.pop(key, 0)):
                port = min(busy, key=busy.__getitem__)
                # Of equally busy ones, another is first next time.
                busy[port] = busy.pop(port)
            homes[key] = port
            if len(homes) > _REMEMBERED_EPISODES:
                homes.popitem(last=False)
            busy[port] += 1
            try:
                await _join(partial(asyncio.open_connection, "127.0.0.1", port), reader, writer, head)
            finally:
                busy[port] -= 1

    _serve(asyncio.start_unix_server(route, path, backlog=4096))


def start_auth_proxy(host: str, port: int, secret: bytes) -> int:
    """Returns a port on `host` that leads to `port` on loopback. The secret itself never crosses the network."""

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, TimeoutError):
            writer.write(challenge := secrets.token_bytes(_PROOF_BYTES))
            proof = await asyncio.wait_for(reader.readexactly(_PROOF_BYTES), _PROOF_SECONDS)
            if hmac.compare_digest(proof, hmac.digest(secret, challenge, "sha256")):
                await _join(partial(asyncio.open_connection, "127.0.0.1", port), reader, writer)

    return _listen(admit, host)


def connect_auth_proxy(host: str, door: int, secret: bytes) -> int:
    """Returns a loopback port that leads through a door."""

    async def connect() -> Streams:
        reader, writer = await asyncio.open_connection(host, door)
        challenge = await asyncio.wait_for(reader.readexactly(_PROOF_BYTES), _PROOF_SECONDS)
        writer.write(hmac.digest(secret, challenge, "sha256"))
        return reader, writer

    return _listen(partial(_join, connect), "127.0.0.1")


def _listen(handler: Callable[..., Awaitable[None]], host: str) -> int:
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    _serve(asyncio.start_server(handler, sock=listener, backlog=4096))
    return int(listener.getsockname()[1])


def _serve(starting: Coroutine[Any, Any, object]) -> None:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(starting, loop).result()


async def _join(
    connect: Connect, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, head: bytes = b""
) -> None:
    """When either side hangs up, so does the other: that is how a generation is cancelled."""
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError, TimeoutError):
        far_reader, far_writer = await connect()
        far_writer.write(head)
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()
