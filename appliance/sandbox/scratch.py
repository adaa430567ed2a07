"""Temporary folders on the host, for what sandboxes need while they last."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from appliance.utils.files import remove_tree
from appliance.utils.locks import file_lock
from appliance.utils.paths import home
from appliance.utils.run_tag import socket_folder

NOBODY = 65534
_LONGEST_TEMPORARY_FOLDER = 60


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a scratch folder for a command outside a run, after removing those of commands that were killed."""
    parent = home() / "scratch"
    with file_lock(parent / "lock", "another command to clear its scratch folders"):
        for old in filter(Path.is_dir, list(parent.iterdir())):
            with suppress(OSError):
                os.close(_lock_folder(old))
                remove_tree(old)
        folder = private_folder(parent)
        lock = _lock_folder(folder)
    try:
        yield folder
    finally:
        remove_tree(folder)
        os.close(lock)


@contextmanager
def gateway_folder() -> Iterator[Path]:
    """Yield a folder for a socket that sandboxes see.

    Their user need not be ours, so the folder is open to all, and the private folder around it keeps others away.
    """
    with socket_folder(_LONGEST_TEMPORARY_FOLDER) as private:
        folder = make_private(private) / "gateway"
        folder.mkdir()
        folder.chmod(0o755)
        yield folder


def _lock_folder(folder: Path) -> int:
    """Lock a folder and return its descriptor. Raises `OSError` if a live command holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def private_folder(parent: Path) -> Path:
    """Create a folder in `parent` that other users cannot enter."""
    return make_private(Path(tempfile.mkdtemp(dir=parent)))


def make_private(folder: Path) -> Path:
    """Keep other users out. Under root, sandboxes may run as `nobody`, who must be able to pass through."""
    folder.chmod(0o700)
    if os.geteuid() == 0:
        try:
            os.chown(folder, -1, NOBODY)
        except OSError:
            return folder
        folder.chmod(0o710)
    return folder
