"""Digests of values and of files' content."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from appliance.utils.files import MIB, write_atomically
from appliance.utils.paths import home

_WORTH_CACHING = 16 * MIB
_SETTLED_SECONDS = 2
"""A file system's clock is coarse, so a file that is newer than this could change again and keep its times."""


def digest(value: object) -> str:
    """A short digest of a value's `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def content_digest(path: Path) -> str:
    """The SHA-256 of a file. A large one is read only once, until it is written, touched or replaced."""
    status = path.stat()
    if status.st_size < _WORTH_CACHING or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return file_digest(path)
    # `cp -p` and `rsync` put the time of modification back. No program can do that to `st_ctime`.
    key = digest((str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cached = home() / "cache" / "digests" / key
    with suppress(OSError):
        return cached.read_text()
    found = file_digest(path)
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cached, found)
    return found


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
