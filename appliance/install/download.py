"""Downloads a pinned file from a package registry or its mirror. It needs only the standard library."""

import asyncio
import hashlib
import http.client
import socket
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import urlsplit

from appliance.errors import InfraError
from appliance.utils.http import proxy_for
from appliance.utils.progress import Progress
from appliance.utils.retry import TransientError, retry_with_progress
from appliance.utils.text import one_line, without_credentials

_TRIES = 3
_SILENCE_SECONDS = 60
_BASE_SECONDS = 300
_SLOWEST_BYTES_A_SECOND = 50_000
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Checksum:
    """The digest that a file must have, with the name of its algorithm in `hashlib`."""

    algorithm: str
    digest: bytes


def mirror_url(base: str, path: str, variable: str) -> str:
    """The address of `path` in a registry. `variable` is the one that may have named the registry."""
    url = f"{base.rstrip('/')}/{path}"
    if url != without_credentials(url):
        raise InfraError(f"{variable} holds a user name or password, which is not supported.")
    return url


def download(url: str, checksum: Checksum, most_bytes: int, file: IO[bytes], progress: Progress) -> None:
    """Write `url` into `file` and rewind it. Raises `InfraError` unless the content has the pinned checksum."""

    async def attempt() -> None:
        _fetch(url, most_bytes, file, progress)

    asyncio.run(retry_with_progress(attempt, f"download {url}", progress, _TRIES))
    file.seek(0)
    found = hashlib.new(checksum.algorithm)
    while chunk := file.read(_CHUNK_BYTES):
        found.update(chunk)
    if found.digest() != checksum.digest:
        raise InfraError(f"{url} does not have the pinned checksum.")
    file.seek(0)


def _fetch(url: str, most_bytes: int, file: IO[bytes], progress: Progress) -> None:
    """Write `url` over what `file` holds. Raises `TransientError` if another try may succeed."""
    seconds = _BASE_SECONDS + most_bytes // _SLOWEST_BYTES_A_SECOND
    deadline = time.monotonic() + seconds
    file.seek(0)
    file.truncate()
    try:
        with _opener_for(url).open(url, timeout=_SILENCE_SECONDS) as response:
            total = int(response.headers.get("Content-Length") or 0)
            while file.tell() <= most_bytes and (chunk := response.read1(_CHUNK_BYTES)):
                file.write(chunk)
                progress(f"Downloading {PurePosixPath(url).name}", file.tell(), total)
                if time.monotonic() > deadline:
                    raise InfraError(f"Cannot download {url}: not finished within {seconds} s.")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if _may_pass(error):
            raise TransientError(one_line(str(error))) from error
        raise InfraError(f"Cannot download {url}: {one_line(str(error))}.") from error
    if file.tell() < min(total, most_bytes):
        raise TransientError(f"it ended after {file.tell()} of {total} bytes")


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code == 429 or error.code >= 500
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    return isinstance(reason, ConnectionError | TimeoutError | socket.gaierror)


def _opener_for(url: str) -> urllib.request.OpenerDirector:
    proxy = proxy_for(url)
    proxies = {urlsplit(url).scheme: proxy} if proxy else {}
    return urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
