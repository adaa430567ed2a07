"""Reading users' files, and writing ours so that an interruption leaves nothing half done."""

import codecs
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import InfraError, UserError

MIB = 1 << 20
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")


def is_hub_id(source: str, folder: Path) -> bool:
    """Whether a task source names a hub data set. A path in `folder`, or what looks like a file's name, does not."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) and not source.lower().endswith(DATA_SUFFIXES)
    return bool(shaped) and not os.path.lexists(folder / source)


def read_bytes(path: Path, what: str, limit_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit_mib * MIB
            data = b"" if too_large else file.read(limit_mib * MIB + 1)
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.") from error
    if too_large or len(data) > limit_mib * MIB:
        raise UserError(f"The {what} {path} is over the limit of {limit_mib} MiB.", "Check that it is the right file.")
    return data


def read_text(path: Path, what: str, limit_mib: int) -> str:
    """The text of a file as editors save it: with or without a byte order mark, and with any line ending."""
    data = read_bytes(path, what, limit_mib)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the {what} is not UTF-8 text.", "Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_patch(path: Path) -> bytes:
    """A patch is bytes, since the files that it changes may be in any encoding. A byte order mark is an editor's."""
    data = read_bytes(path, "patch", limit_mib=64)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def new_folder(final: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `final` once the block has filled it and it is on disk."""
    partial = final.with_name(f".{final.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            if not path.is_symlink():
                _flush(path)
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
        _flush(final.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def locked(path: Path, waiting_for: str, seconds: float = 3600) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The kernel releases it if we die."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise InfraError(f"Waited {seconds:g} s for {waiting_for} (lock {path}).") from None
                time.sleep(0.1)
        yield


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
