"""Cleaning up after an earlier supervisor of this run that was killed. Only what has the run's tag is touched."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from appliance.errors import InfraError
from appliance.store.folder import RunFolder
from appliance.utils.files import remove_tree
from appliance.utils.run_tag import FOLDER_PREFIX, TAG_FILE, TAG_VARIABLE

_KILL_WAIT_SECONDS = 120
"""Giving back many GiB of GPU memory takes a while."""


def run_tag_of(folder: RunFolder) -> str:
    """Return the tag that marks this run's processes.

    It depends on the folder's identity, so a copied run never kills the original's. Whoever has just taken the run's
    lock knows that every other process with the tag is an orphan.
    """
    identity = f"{folder.path.resolve()}/{folder.path.stat().st_ino}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]


def kill_orphans(tag: str) -> int:
    """Kill the processes that have `tag`, and remove their socket folders. Returns how many processes there were."""
    killed: set[psutil.Process] = set()
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    while alive := [process for process in killed | _tagged_processes(tag) if _is_alive(process)]:
        if time.monotonic() > deadline:
            orphan = f"process {alive[0].pid}, left by this run's last supervisor"
            cause = f"Waited {_KILL_WAIT_SECONDS} s for {orphan}, to end."
            raise InfraError(cause, "It is stuck in the kernel or a driver. Restart the machine.")
        for process in alive:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        killed.update(alive)
        time.sleep(0.05)
    _remove_socket_folders(tag)
    return len(killed)


def _remove_socket_folders(tag: str) -> None:
    for parent in {tempfile.gettempdir(), "/tmp"}:
        for folder in Path(parent).glob(f"{FOLDER_PREFIX}*"):
            with suppress(OSError):
                if os.readlink(folder / TAG_FILE) == tag and folder.lstat().st_uid == os.getuid():
                    remove_tree(folder)


def _tagged_processes(tag: str) -> set[psutil.Process]:
    """Return the processes that have `tag`, with their descendants, which may have environments of their own."""
    tagged = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(TAG_VARIABLE) == tag and process.pid != os.getpid():
                tagged.update([process, *process.children(recursive=True)])
    supervisor = psutil.Process()
    return tagged - {supervisor, *supervisor.parents(), *supervisor.children(recursive=True)}


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
