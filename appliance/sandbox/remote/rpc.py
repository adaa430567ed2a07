"""Calls in both directions over one stream of bytes. Cancelling a call cancels its work at the other end."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from appliance.errors import ApplianceError, InfraError, SandboxError, TaskError, UserError
from appliance.sandbox.pipe import message, next_message

Handler = Callable[..., Awaitable[list[bytes] | None]]

_log = logging.getLogger(__name__)
_ERRORS = {kind.__name__.encode(): kind for kind in (TaskError, UserError, SandboxError, InfraError)}


class RpcPeer:
    def __init__(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name = name
        self.lost = False
        self._handlers: dict[bytes, Handler] = {}
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[list[bytes]]] = {}
        self._working: dict[int, asyncio.Task[None]] = {}

    def offer(self, *handlers: Handler) -> None:
        self._handlers |= {each.__name__.lstrip("_").encode(): each for each in handlers}

    async def call(self, name: str, *arguments: bytes) -> list[bytes]:
        if self.lost:
            raise self._loss()
        number = self.tell(name, *arguments)
        answer = self._asked[number] = asyncio.Future[list[bytes]]()
        try:
            kind, *parts = await answer
        except asyncio.CancelledError:
            self._send(number, b"cancel")
            raise
        finally:
            del self._asked[number]
        if kind == b"lost":
            raise self._loss()
        if kind != b"ok":
            cause, fix = (part.decode(errors="replace") for part in parts)
            raise _ERRORS.get(kind, SandboxError)(f"On {self.name}: {cause}", fix)
        return parts

    def tell(self, name: str, *arguments: bytes) -> int:
        """A call whose answer nobody waits for."""
        self._send(number := next(self._numbers), b"call", name.encode(), *arguments)
        return number

    async def serve(self) -> None:
        """Until the stream ends. All work for the other end then ends too."""
        try:
            while (received := await next_message(self._reader))[1]:
                self._take(*received)
        finally:
            self.close()
            await asyncio.gather(*self._working.values(), return_exceptions=True)

    def close(self) -> None:
        if not self.lost:
            self.lost = True
            if not self._writer.is_closing():
                self._writer.transport.abort()
            self._reader.feed_eof()
            for answer in self._asked.values():
                with suppress(asyncio.InvalidStateError):
                    answer.set_result([b"lost"])
            for work in self._working.values():
                work.cancel()

    def _take(self, number: int, parts: list[bytes]) -> None:
        if parts[0] == b"call" and not self.lost:
            self._working[number] = asyncio.create_task(self._answer(number, *parts[1:]))
            self._working[number].add_done_callback(lambda _: self._working.pop(number))
        elif parts[0] == b"cancel":
            if number in self._working:
                self._working[number].cancel()
        elif (answer := self._asked.get(number)) and not answer.done():
            answer.set_result(parts)

    async def _answer(self, number: int, name: bytes, *arguments: bytes) -> None:
        try:
            self._send(number, b"ok", *(await self._handlers[name](*arguments) or ()))
        except ApplianceError as error:
            self._send(
                number, *(text.encode(errors="replace") for text in (type(error).__name__, error.cause, error.fix))
            )
        except Exception as error:
            _log.exception("A call from %s failed", self.name)
            self._send(number, b"SandboxError", repr(error).encode(), b"")

    def _send(self, number: int, *parts: bytes) -> None:
        if not (self.lost or self._writer.is_closing()):
            self._writer.write(message(number, parts))

    def _loss(self) -> SandboxError:
        return SandboxError(f"The machine {self.name} was lost, with its sandboxes.")
