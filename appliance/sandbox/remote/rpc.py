"""Calls in both directions over one stream of bytes. Cancelling a call cancels its work at the other end."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from appliance.errors import ApplianceError, InfraError, SandboxError, TaskError, UserError
from appliance.sandbox.pipe import encode_message, read_message

Handler = Callable[..., Awaitable[list[bytes] | None]]

_log = logging.getLogger(__name__)
_ERRORS = {kind.__name__.encode(): kind for kind in (TaskError, UserError, SandboxError, InfraError)}


class RpcPeer:
    """One end of a connection on which either side can call the other's handlers."""

    def __init__(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name = name
        self.lost = False
        self._handlers: dict[bytes, Handler] = {}
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count(1)
        self._pending: dict[int, asyncio.Future[list[bytes]]] = {}
        self._handler_tasks: dict[int, asyncio.Task[None]] = {}

    def register(self, *handlers: Handler) -> None:
        """Let the other end call these handlers, each by its function's name without a leading underscore."""
        self._handlers |= {handler.__name__.lstrip("_").encode(): handler for handler in handlers}

    async def call(self, name: str, *arguments: bytes) -> list[bytes]:
        """Call a handler at the other end, and return its answer or raise its error."""
        if self.lost:
            raise self._lost_error()
        number = self.notify(name, *arguments)
        answer = self._pending[number] = asyncio.Future[list[bytes]]()
        try:
            kind, *parts = await answer
        except asyncio.CancelledError:
            self._send(number, b"cancel")
            raise
        finally:
            del self._pending[number]
        if kind == b"lost":
            raise self._lost_error()
        if kind != b"ok":
            cause, fix = (part.decode(errors="replace") for part in parts)
            raise _ERRORS.get(kind, SandboxError)(f"On {self.name}: {cause}", fix)
        return parts

    def notify(self, name: str, *arguments: bytes) -> int:
        """Call a handler at the other end without waiting for its answer, and return the call's number."""
        number = next(self._numbers)
        self._send(number, b"call", name.encode(), *arguments)
        return number

    async def serve(self) -> None:
        """Handle messages until the stream ends, and then cancel all work for the other end."""
        try:
            while True:
                number, parts = await read_message(self._reader)
                if not parts:
                    break
                self._dispatch(number, parts)
        finally:
            self.close()
            await asyncio.gather(*self._handler_tasks.values(), return_exceptions=True)

    def close(self) -> None:
        if not self.lost:
            self.lost = True
            if not self._writer.is_closing():
                self._writer.transport.abort()
            self._reader.feed_eof()
            for answer in self._pending.values():
                with suppress(asyncio.InvalidStateError):
                    answer.set_result([b"lost"])
            for task in self._handler_tasks.values():
                task.cancel()

    def _dispatch(self, number: int, parts: list[bytes]) -> None:
        if parts[0] == b"call" and not self.lost:
            self._handler_tasks[number] = asyncio.create_task(self._answer(number, *parts[1:]))
            self._handler_tasks[number].add_done_callback(lambda _: self._handler_tasks.pop(number))
        elif parts[0] == b"cancel":
            if number in self._handler_tasks:
                self._handler_tasks[number].cancel()
        elif (answer := self._pending.get(number)) and not answer.done():
            answer.set_result(parts)

    async def _answer(self, number: int, name: bytes, *arguments: bytes) -> None:
        try:
            answer = await self._handlers[name](*arguments) or []
            self._send(number, b"ok", *answer)
        except ApplianceError as error:
            parts = [text.encode(errors="replace") for text in (type(error).__name__, error.cause, error.fix)]
            self._send(number, *parts)
        except Exception as error:
            _log.exception("A call from %s failed", self.name)
            self._send(number, b"SandboxError", repr(error).encode(), b"")

    def _send(self, number: int, *parts: bytes) -> None:
        if not (self.lost or self._writer.is_closing()):
            self._writer.write(encode_message(number, parts))

    def _lost_error(self) -> SandboxError:
        return SandboxError(f"The machine {self.name} was lost, with its sandboxes.")
