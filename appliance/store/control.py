"""Asking a live run to do something, over the socket in its folder. Only the run's owner can."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.errors import InfraError, UserError
from appliance.store.folder import RunFolder

_SECONDS = 30


@contextmanager
def control_address(folder: RunFolder) -> Iterator[str]:
    """A socket's path may have 107 bytes, and the folder's may be longer."""
    descriptor = os.open(folder.path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)


def send_action(folder: RunFolder, action: str, target: str = "") -> str:
    """Returns the supervisor's answer, as a sentence."""
    try:
        with control_address(folder) as address, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS)
            connection.connect(address)
            connection.sendall(json.dumps({"action": action, "target": target}).encode() + b"\n")
            answer = json.loads(connection.makefile().readline())
    except PermissionError as error:
        raise UserError(f"The run {folder.name} belongs to another user.") from error
    except TimeoutError as error:
        raise InfraError(f"Waited {_SECONDS} s for the run {folder.name} to answer.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"The run {folder.name} is not running.", f"`appliance resume {folder.name}`") from error
    if not answer["done"]:
        raise UserError(answer["message"])
    return str(answer["message"])
