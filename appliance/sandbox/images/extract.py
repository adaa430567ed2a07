"""Takes a layer's tar apart, into a list of entries and the contents of its files.

Contents are stored under numbers. No name in the tar is ever used as a path here, so none can lead outside.
"""

import gzip
import hashlib
import io
import json
import os
import sys
import tarfile
import zlib
from enum import StrEnum
from pathlib import Path
from typing import IO, cast

from appliance.errors import TaskError
from appliance.sandbox.images.layout import LayerRecord, write_record
from appliance.utils.files import MIB

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 4096
_LONGEST_HEADER = 16 * MIB
_LATEST_SECOND = 1 << 33


class EntryKind(StrEnum):
    """The type of an entry in a layer, as entries.json stores it."""

    FILE = "f"
    FOLDER = "d"
    SYMLINK = "s"
    HARD_LINK = "h"
    SPECIAL = "x"


# The kind, the name, a link's target or a file's number, and the time in nanoseconds.
LayerEntry = tuple[str, str, str, int]


class _HashingReader:
    """A file that is read once, forwards, and hashed on the way. tarfile's own stream mode copies far more."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.hash = hashlib.sha256()
        self.last_read = b""
        self._file = file
        self._position = 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError("a header has an absurd size")
        self.last_read = self._file.read(size)
        self.hash.update(self.last_read)
        self._position += len(self.last_read)
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("its members overlap")
        while self._position < position and self.read(min(position - self._position, MIB)):
            pass
        # Some builders leave out the padding after the last file.
        self._position = position


def extract(blob: Path, folder: Path) -> None:
    """Extract a layer's blob into `folder`, as files/, entries.json and layer.json."""
    (folder / "files").mkdir(parents=True)
    try:
        with _open_decompressed(blob) as file:
            stream = _HashingReader(file)
            entries, size = _extract_members(stream, f"{folder}/files")
            while stream.read(MIB):
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError, ValueError) as error:
        raise TaskError(f"its layer {blob.name[:12]} is not a readable tar ({error})") from error
    size += (folder / "entries.json").write_text(json.dumps(entries))
    write_record(folder / "layer.json", LayerRecord(f"sha256:{stream.hash.hexdigest()}", size))


def _open_decompressed(blob: Path) -> io.BufferedIOBase:
    """Open a blob by the compression that its first bytes show. Media types are often wrong about it."""
    with blob.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(b"\x1f\x8b\x08"):
        return gzip.open(blob)
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
        return zstd.ZstdFile(blob)
    return blob.open("rb")


def _extract_members(stream: _HashingReader, files: str) -> tuple[list[LayerEntry], int]:
    """Write the files' contents into the folder `files`. Return all entries, and the disk that they take."""
    entries: list[LayerEntry] = []
    size = 0
    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8")
    except tarfile.ReadError:
        if stream.tell():
            raise
        return entries, size
    for member in archive:
        kind = _kind(member)
        target = member.linkname
        if "\0" in member.name + target or (kind is EntryKind.SYMLINK and not target):
            raise tarfile.ReadError(f"{member.name!r} has an impossible name or target")
        time = round(min(max(member.mtime, 0), _LATEST_SECOND) * 1_000_000) * 1000
        if kind is EntryKind.FILE:
            target = str(len(entries))
            content = archive.extractfile(member) if member.issparse() else stream
            assert content
            _write_file(f"{files}/{target}", content, member, time)
            size += -(-member.size // BLOCK_BYTES) * BLOCK_BYTES
        entries.append((kind, member.name, target, time))
        stream.seek(archive.offset)
    # tarfile takes a damaged header for the end of the archive.
    if stream.last_read.strip(b"\0"):
        raise tarfile.ReadError("a header is damaged")
    return entries, size


def _kind(member: tarfile.TarInfo) -> EntryKind:
    if member.isreg():
        return EntryKind.FILE
    if member.isdir():
        return EntryKind.FOLDER
    if member.issym():
        return EntryKind.SYMLINK
    return EntryKind.HARD_LINK if member.islnk() else EntryKind.SPECIAL


def _write_file(path: str, content: IO[bytes] | _HashingReader, member: tarfile.TarInfo, time: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if member.mode & 0o100 else 0o644)
    try:
        left = member.size
        while left > 0:
            chunk = content.read(min(left, MIB))
            if not chunk:
                raise EOFError(f"it ends inside {member.name!r}")
            left -= len(chunk)
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
        os.utime(descriptor, ns=(time, time))
    finally:
        os.close(descriptor)
