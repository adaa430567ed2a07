"""The client of a run's control socket, by which the run's owner asks a live supervisor to do something."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.errors import InfraError, UserError
from appliance.store.folder import RunFolder

_ANSWER_SECONDS = 30


@contextmanager
def control_address(folder: RunFolder) -> Iterator[str]:
    """Yield a short path to the run's control socket. A socket's path holds 107 bytes, and the folder's may not fit."""
    descriptor = os.open(folder.path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)


def send_action(folder: RunFolder, action: str, target: str = "") -> str:
    """Ask the supervisor to carry out an action, and return its answer as a sentence. A refusal raises `UserError`."""
    try:
        with control_address(folder) as address, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(address)
            connection.sendall(json.dumps({"action": action, "target": target}).encode() + b"\n")
            answer = json.loads(connection.makefile().readline())
    except PermissionError as error:
        raise UserError(f"The run {folder.name} belongs to another user.") from error
    except TimeoutError as error:
        raise InfraError(f"Waited {_ANSWER_SECONDS} s for the run {folder.name} to answer.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"The run {folder.name} is not running.", f"`appliance resume {folder.name}`") from error
    if not answer["done"]:
        raise UserError(answer["message"])
    return str(answer["message"])
