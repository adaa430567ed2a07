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


class Kind(StrEnum):
    FILE = "f"
    FOLDER = "d"
    SYMLINK = "s"
    HARD_LINK = "h"
    SPECIAL = "x"


# The kind, the name, a link's target or a file's number, and the time in nanoseconds.
Entry = tuple[str, str, str, int]


class _Stream:
    """A tar that is read once, forwards, and hashed on the way. tarfile's own stream mode copies far more."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.hash = hashlib.sha256()
        self.last = b""
        self._file = file
        self._position = 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError("a header has an absurd size")
        self.last = self._file.read(size)
        self.hash.update(self.last)
        self._position += len(self.last)
        return self.last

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
    (folder / "files").mkdir(parents=True)
    try:
        with _opened(blob) as file:
            stream = _Stream(file)
            entries, size = _take_apart(stream, f"{folder}/files")
            while stream.read(MIB):
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError, ValueError) as error:
        raise TaskError(f"its layer {blob.name[:12]} is not a readable tar ({error})") from error
    size += (folder / "entries.json").write_text(json.dumps(entries))
    write_record(folder / "layer.json", LayerRecord(f"sha256:{stream.hash.hexdigest()}", size))


def _opened(blob: Path) -> io.BufferedIOBase:
    """Media types are often wrong about the compression, and the first bytes are not."""
    with blob.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(b"\x1f\x8b\x08"):
        return gzip.open(blob)
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
        return zstd.ZstdFile(blob)
    return blob.open("rb")


def _take_apart(stream: _Stream, files: str) -> tuple[list[Entry], int]:
    entries: list[Entry] = []
    size = 0
    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8")
    except tarfile.ReadError:
        if stream.tell():
            raise
        return entries, size
    for member in archive:
        kind, target = _kind(member), member.linkname
        if "\0" in member.name + target or (kind is Kind.SYMLINK and not target):
            raise tarfile.ReadError(f"{member.name!r} has an impossible name or target")
        time = round(min(max(member.mtime, 0), _LATEST_SECOND) * 1_000_000) * 1000
        if kind is Kind.FILE:
            target = str(len(entries))
            content = archive.extractfile(member) if member.issparse() else stream
            assert content
            _write(f"{files}/{target}", content, member, time)
            size += -(-member.size // BLOCK_BYTES) * BLOCK_BYTES
        entries.append((kind, member.name, target, time))
        stream.seek(archive.offset)
    # tarfile takes a damaged header for the end of the archive.
    if stream.last.strip(b"\0"):
        raise tarfile.ReadError("a header is damaged")
    return entries, size


def _kind(member: tarfile.TarInfo) -> Kind:
    if member.isreg():
        return Kind.FILE
    if member.isdir():
        return Kind.FOLDER
    return Kind.SYMLINK if member.issym() else Kind.HARD_LINK if member.islnk() else Kind.SPECIAL


def _write(path: str, content: IO[bytes] | _Stream, member: tarfile.TarInfo, time: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if member.mode & 0o100 else 0o644)
    try:
        left = member.size
        while left > 0:
            if not (chunk := content.read(min(left, MIB))):
                raise EOFError(f"it ends inside {member.name!r}")
            left -= len(chunk)
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
        os.utime(descriptor, ns=(time, time))
    finally:
        os.close(descriptor)
