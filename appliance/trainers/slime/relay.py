"""The router listens on the stack's own loopback. This brings it to a Unix socket, which the supervisor can reach."""

import asyncio
import threading
from contextlib import closing, suppress


def start_relay(socket: str, host: str, port: int) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """When either side hangs up, so does the other: that is how a generation is cancelled."""
        with closing(writer), suppress(OSError):
            router_reader, router_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(_copy(reader, router_writer), _copy(router_reader, writer))

    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.start_unix_server(join, socket, backlog=4096))
    threading.Thread(target=loop.run_forever, daemon=True).start()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()
