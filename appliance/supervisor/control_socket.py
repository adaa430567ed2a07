"""The server of a run's control socket, which takes one line of JSON each way. `store.control` is its client."""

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
_REQUEST_SECONDS = 30

Action = Callable[[str], str]
"""An operator's action. It takes its target, such as a task's id, and says what it did or raises `UserError`."""


@asynccontextmanager
async def serve_control_socket(folder: RunFolder, actions: Mapping[str, Action], store: Writer) -> AsyncIterator[None]:
    """Serve `actions` by name, and record each that is carried out. More may be added as the run gets further."""

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, LookupError, TypeError):
            request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS))
            answer = carry_out(str(request["action"]), str(request["target"]))
            writer.write(json.dumps(answer).encode() + b"\n")
            await writer.drain()

    def carry_out(action: str, target: str) -> dict[str, object]:
        if action not in actions:
            return {"done": False, "message": f"The run cannot {one_line(action)} now: it is not training."}
        try:
            message = actions[action](target)
        except UserError as error:
            return {"done": False, "message": str(error)}
        _log.info("Asked to %s: %s", action, one_line(message, 400))
        store.add_event("operator", message)
        return {"done": True, "message": message}

    with control_address(folder) as address, ExitStack() as stack:
        try:
            server = await asyncio.start_unix_server(serve_connection, address, start_serving=False)
            stack.callback(server.close)
            stack.callback(Path(address).unlink, missing_ok=True)
            os.chmod(address, 0o600)
            await server.start_serving()
        except OSError as error:
            # Some file systems hold no sockets, and the run can train without one.
            store.alert(
                "control",
                f"No control socket can be made in the run's folder ({error.strerror}). "
                "`appliance stop` still works, but `pause` and the other controls do not.",
            )
        yield
