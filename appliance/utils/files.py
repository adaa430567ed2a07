"""Reading users' files, and writing ours so that an interruption leaves nothing half done."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import UserError

MIB = 1 << 20
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PACKED_SUFFIX = re.compile(r"(?i)\.(?:gz|gzip|zst|zstd)$")


def unpacked_name(name: str) -> str:
    """A file's name without the suffix of gzip or zstd."""
    return _PACKED_SUFFIX.sub("", name)


def is_table(name: str) -> bool:
    """Whether a file's name is that of a CSV or TSV file."""
    return unpacked_name(name).lower().endswith(_TABLE_SUFFIXES)


def is_data_file(name: str) -> bool:
    """Whether a file's name is that of a format from which we read rows."""
    return unpacked_name(name).lower().endswith(_DATA_SUFFIXES + _TABLE_SUFFIXES)


def is_hub_id(source: str, folder: Path) -> bool:
    """Whether a task source names a hub data set. A path in `folder`, or what looks like a file's name, does not."""
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) and not is_data_file(source)
    return bool(looks_like_id) and not os.path.lexists(folder / source)


def read_bytes(path: Path, what: str, limit_mib: int) -> bytes:
    """Read a user's file. If it is unreadable or too large, the `UserError` calls it "the `what`"."""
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
    """Read a user's text file as editors save it: with or without a byte order mark, and with any line ending."""
    return _read_and_decode(path, what, limit_mib, "strict").replace("\r\n", "\n").replace("\r", "\n")


def read_patch(path: Path) -> bytes:
    """Read a patch as bytes, since the files that it changes may be in any encoding. A byte order mark is dropped."""
    return _read_and_decode(path, "patch", 64, "surrogateescape").encode(errors="surrogateescape")


def not_text_error(path: Path, what: str, error: UnicodeDecodeError, lines_before: int = 0) -> UserError:
    """The error that names the line on which decoding failed."""
    before = error.object[: error.start].decode(error.encoding, "replace")
    line = lines_before + len(re.findall(r"\r\n?|\n", before)) + 1
    return UserError(f"{path}, line {line}: the {what} is not {error.encoding.upper()} text.", "Save it as UTF-8.")


def _read_and_decode(path: Path, what: str, limit_mib: int, errors: str) -> str:
    # Imported late: launch.sh uses this module before any package is installed.
    import webencodings

    try:
        return str(webencodings.decode(read_bytes(path, what, limit_mib), webencodings.UTF8, errors)[0])
    except UnicodeDecodeError as error:
        raise not_text_error(path, what, error) from None


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that, even after a crash, it has either its old or its new content."""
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


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_to_all(folder: Path) -> None:
    """Make a tree readable by every user, whatever our umask, since a container's user need not be ours."""
    for path in [folder, *folder.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def remove_tree(folder: Path) -> None:
    """Remove `folder`, including what sandboxed code made read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        folder.chmod(0o700)
        for parent, folders, _ in os.walk(folder):
            for name in folders:
                path = Path(parent, name)
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def link_or_copy(source: str, target: str) -> None:
    """Make a hard link, or a copy where the file system has no links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def raise_open_file_limit() -> None:
    """Allow this process many open files. Each episode holds a few pipes or sockets, and the usual limit is 1024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
