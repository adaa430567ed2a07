"""The first program on another machine, in whatever Python 3.8 or later is there.

It reads our code from standard input, builds our environment as launch.sh does, prints `ready` or the cause of its
failure, and becomes the worker.
"""

from __future__ import annotations

import io
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile

# `station` is the name of the worker's environment on disk.
_BUILD = 'set -euo pipefail; source "$1/setup/environment.sh"; ensure_environment "$1" station base'
_CHECK_PACKAGES = "import aiohttp, orjson, psutil, pydantic, pytest, sys, webencodings; print(sys.prefix)"
_START = "import sys; sys.path.insert(0, sys.argv[1]); from appliance.sandbox.remote.worker import main; main()"


def _read(size: int) -> bytes:
    """Read from standard input without a buffer, since what follows is for the worker."""
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            sys.exit(1)
        data += chunk
    return data


def _receive_code(home: str) -> str:
    """Read our code from standard input, unpack it unless it is cached, and return its folder."""
    digest, size = struct.unpack(">24sI", _read(28))
    data = _read(size)
    code = f"{home}/cache/code-{digest.decode()}"
    if not os.path.isdir(code):
        os.makedirs(f"{home}/cache", exist_ok=True)
        partial = tempfile.mkdtemp(dir=f"{home}/cache")
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            archive.extractall(partial)
        try:
            os.rename(partial, code)
        except OSError:
            # Another worker on this machine was quicker.
            shutil.rmtree(partial)
    return code


def _find_python(code: str) -> str:
    """Return the worker's Python: the one that the user names, or else one in an environment that we build."""
    if given := os.environ.get("APPLIANCE_WORKER_PYTHON"):
        command = [given, "-c", _CHECK_PACKAGES]
    else:
        command = ["bash", "-c", _BUILD, "bash", code]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise OSError(result.stderr[-800:])
    return given or f"{result.stdout.strip()}/bin/python"


def main() -> None:
    for name in ("PYTHONPATH", "PYTHONHOME"):
        os.environ.pop(name, None)
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    home = os.path.abspath(os.path.expanduser(os.environ.get("APPLIANCE_HOME") or f"{data}/appliance"))
    try:
        code = _receive_code(home)
        python = _find_python(code)
        os.dup2(os.open(f"{home}/station.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    except OSError as error:
        print("Its set-up failed:", *str(error).split())
        sys.exit(1)
    print("ready", flush=True)
    os.execvp(python, [python, "-P", "-c", _START, code])


if __name__ == "__main__":
    main()
