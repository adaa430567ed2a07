"""The broker's changes to a file's mode and times, which it makes only in the writable folders."""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.sandbox.guest.confinement.kernel import Call, refusal, system_call
from appliance.sandbox.guest.confinement.policy import is_below
from appliance.sandbox.guest.confinement.request import AT_FDCWD, Request

_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000


def change_mode(request: Request, writable: list[str]) -> None:
    """Carry out `chmod`, `fchmod` or `fchmodat`."""
    if request.call == Call.FCHMODAT:
        found = request.locate(request.integer(0), request.path(1))
    elif request.call == Call.FCHMOD:
        found = request.locate(request.integer(0), b"")
    else:
        found = request.locate(AT_FDCWD, request.path(0))
    mode = request.integer(2 if request.call == Call.FCHMODAT else 1)
    with only_below(found, writable, errno.EROFS) as path:
        if stat.S_ISLNK(os.fstat(found).st_mode):
            raise refusal(errno.EOPNOTSUPP)
        os.chmod(path, mode & 0o7777)
    request.finish()


def change_times(request: Request, writable: list[str]) -> None:
    """Carry out `utimensat`, or one of the three older calls."""
    if request.call in (Call.UTIME, Call.UTIMES):
        times = _times(request, 1)
        found = request.locate(AT_FDCWD, request.path(0))
    else:
        times = _times(request, 2)
        flags = request.integer(3) if request.call == Call.UTIMENSAT else 0
        path = request.path(1) if request.arguments[1] else b""
        found = request.locate(request.integer(0), path, follow_links=not flags & _AT_SYMLINK_NOFOLLOW)
    with only_below(found, writable, errno.EROFS):
        system_call(Call.UTIMENSAT, found, b"", times, _AT_EMPTY_PATH)
    request.finish()


def _times(request: Request, position: int) -> bytes | None:
    """Return the two times of a call in the form that `utimensat` takes, or None for the present."""
    if not request.arguments[position]:
        return None
    if request.call == Call.UTIMENSAT:
        return request.memory(position, 32)
    if request.call == Call.UTIME:
        accessed, modified = struct.unpack("2q", request.memory(position, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    accessed, accessed_micros, modified, modified_micros = struct.unpack("4q", request.memory(position, 32))
    return struct.pack("4q", accessed, accessed_micros * 1000, modified, modified_micros * 1000)


@contextmanager
def only_below(descriptor: int, folders: list[str], error_number: int) -> Iterator[str]:
    """Yield a path for an open file that lies in `folders`, or else raise. The descriptor is closed afterwards.

    The check stays true, since Landlock lets no file be moved or linked into those folders or out of them.
    """
    path = f"/proc/self/fd/{descriptor}"
    try:
        if not is_below(os.readlink(path), folders):
            raise refusal(error_number)
        yield path
    finally:
        os.close(descriptor)
