"""Reading a data file as a stream of lines: unpacked, decoded, and within the limits of size."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from appliance.errors import UserError
from appliance.utils.files import MIB, not_text_error

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FILE_LIMIT_GIB = 16
ROW_LIMIT = 1_000_000
VALUE_LIMIT_MIB = 1024
CHUNK_BYTES = MIB // 16

_GZIP = b"\x1f\x8b"
# pzstd begins with a frame that readers skip.
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_OTHER_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"7z\xbc\xaf")


def check_size(file: Path | str, size: int) -> None:
    if size > FILE_LIMIT_GIB * 1024 * MIB:
        raise UserError(f"The file {file} is over the limit of {FILE_LIMIT_GIB} GiB.", "Split it into several.")


def check_count(file: Path, rows: int) -> None:
    if rows > ROW_LIMIT:
        raise UserError(f"The file {file} is over the limit of {ROW_LIMIT:,} rows.", "Keep a part of it.")


def check_length(file: Path, length: int) -> None:
    if length > VALUE_LIMIT_MIB * MIB:
        cause = f"{file} holds a line or a JSON value that is over the limit of {VALUE_LIMIT_MIB} MiB."
        raise UserError(cause, "Write one whole JSON object on each line.")


def text_lines(file: Path, stream: io.BufferedReader) -> Iterator[str]:
    """Yield each line with its own ending, which is LF, CRLF or CR."""
    count = 0
    unfinished: list[str] = []
    length = 0
    try:
        for text in webencodings.iter_decode(_read_chunks(file, stream), webencodings.UTF8, "strict")[0]:
            start = 0
            while end := text.find("\n", start) + 1:
                unfinished.append(text[start:end])
                for line in _split_at_cr("".join(unfinished)):
                    count += 1
                    yield line
                unfinished.clear()
                length = 0
                start = end
            unfinished.append(text[start:])
            length += len(text) - start
            check_length(file, length)
    except UnicodeDecodeError as error:
        raise not_text_error(file, "file", error, lines_before=count + "".join(unfinished).count("\r")) from None
    if last := "".join(unfinished):
        yield from _split_at_cr(last)


def _split_at_cr(line: str) -> Iterable[str]:
    # `str.splitlines` would also divide at characters that JSON allows inside a string.
    return io.StringIO(line, newline="") if "\r" in line.removesuffix("\r\n") else (line,)


def _read_chunks(file: Path, stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield the file's bytes, unpacked if it is compressed with gzip or zstd."""
    start = stream.peek()
    if start.startswith(_OTHER_ARCHIVES):
        raise UserError(f"The file {file} is compressed, but not with gzip or zstd.", "Unpack it.")
    reader: io.BufferedIOBase = stream
    if start.startswith(_GZIP):
        reader = gzip.GzipFile(fileobj=stream)
    elif start.startswith(_ZSTD):
        reader = zstd.ZstdFile(stream)
    size = 0
    try:
        while chunk := reader.read(CHUNK_BYTES):
            if not size and (chunk.startswith(b"PAR1") or chunk.startswith(b"ustar", 257)):
                raise UserError(f"The file {file} is a tar archive, or a Parquet file inside an archive.", "Unpack it.")
            size += len(chunk)
            check_size(file, size)
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise UserError(
            f"The compressed file {file} cannot be unpacked: {error}.", "Download or write it again."
        ) from None
