"""Ends what an earlier supervisor of this run left behind. Only what carries the run's mark is touched."""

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
from appliance.utils.run_tag import FOLDER_PREFIX, MARK_FILE, VARIABLE

# Giving back many GiB of GPU memory takes a while.
_SECONDS = 120


def run_tag_of(folder: RunFolder) -> str:
    """A copy of the folder has another. Whoever holds the run's lock knows that all who bear it are orphans."""
    return hashlib.sha256(os.fsencode(f"{folder.path.resolve()}/{folder.path.stat().st_ino}")).hexdigest()[:24]


def reap(mark: str) -> int:
    """Returns how many processes it ended."""
    ended, deadline = set[psutil.Process](), time.monotonic() + _SECONDS
    while alive := [each for each in ended | _marked(mark) if _lives(each)]:
        if time.monotonic() > deadline:
            cause = f"Waited {_SECONDS} s for process {alive[0].pid}, left by this run's last supervisor, to end."
            raise InfraError(cause, "It is stuck in the kernel or a driver. Restart the machine.")
        for process in alive:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        ended.update(alive)
        time.sleep(0.05)
    for place in {tempfile.gettempdir(), "/tmp"}:
        for link in Path(place).glob(f"{FOLDER_PREFIX}*"):
            with suppress(OSError):
                if os.readlink(link / MARK_FILE) == mark and link.lstat().st_uid == os.getuid():
                    remove_tree(link)
    return len(ended)


def _marked(mark: str) -> set[psutil.Process]:
    """With their descendants, which may have environments of their own."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(VARIABLE) == mark and process.pid != os.getpid():
                found.update([process, *process.children(recursive=True)])
    ourselves = psutil.Process()
    return found - {ourselves, *ourselves.parents(), *ourselves.children(recursive=True)}


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
