"""The supervisor's side of the control socket: one line of JSON each way."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

from appliance.errors import UserError
from appliance.store.control import control_address
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.utils.text import one_line

_log = logging.getLogger(__name__)
_SECONDS = 30

Action = Callable[[str], str]
"""Takes its target, and says what it did. It raises `UserError` to refuse."""


@asynccontextmanager
async def serve_control_socket(folder: RunFolder, actions: Mapping[str, Action], store: Writer) -> AsyncIterator[None]:
    """`actions` may gain entries as the run gets further. Each that is carried out is recorded."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, LookupError, TypeError):
            request = json.loads(await asyncio.wait_for(reader.readline(), _SECONDS))
            writer.write(json.dumps(carry_out(str(request["action"]), str(request["target"]))).encode() + b"\n")
            await writer.drain()

    def carry_out(action: str, target: str) -> dict[str, object]:
        if action not in actions:
            return {"done": False, "message": f"The run cannot {one_line(action)} now: it is not training."}
        try:
            message = actions[action](target)
        except UserError as error:
            return {"done": False, "message": str(error)}
        _log.info("Asked to %s: %s", action, one_line(message, 400))
        store.event("operator", message)
        return {"done": True, "message": message}

    with control_address(folder) as address, ExitStack() as stack:
        try:
            server = await asyncio.start_unix_server(answer, address, start_serving=False)
            stack.callback(server.close)
            stack.callback(Path(address).unlink, missing_ok=True)
            os.chmod(address, 0o600)
            await server.start_serving()
        except OSError as error:
            # Some file systems hold no sockets, and the run can train without one.
            store.alert("control", f"The run's folder takes no socket ({error.strerror}), so only `stop` can steer it.")
        yield
