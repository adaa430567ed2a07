"""Downloads a pinned file from a package registry or its mirror. It needs only the standard library."""

import hashlib
import http.client
import time
import urllib.request
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import urlsplit

from appliance.errors import InfraError
from appliance.utils.http import proxy_for
from appliance.utils.progress import Progress
from appliance.utils.text import one_line, without_credentials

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
    seconds = _BASE_SECONDS + most_bytes // _SLOWEST_BYTES_A_SECOND
    deadline = time.monotonic() + seconds
    found = hashlib.new(checksum.algorithm)
    try:
        with _opener_for(url).open(url, timeout=_SILENCE_SECONDS) as response:
            total = int(response.headers.get("Content-Length") or 0)
            while file.tell() <= most_bytes and (chunk := response.read1(_CHUNK_BYTES)):
                file.write(chunk)
                found.update(chunk)
                progress(f"Downloading {PurePosixPath(url).name}", file.tell(), total)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"not finished within {seconds} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InfraError(f"Cannot download {url}: {one_line(str(error))}.") from error
    if found.digest() != checksum.digest:
        raise InfraError(f"{url} does not have the pinned checksum.")
    file.seek(0)


def _opener_for(url: str) -> urllib.request.OpenerDirector:
    proxy = proxy_for(url)
    proxies = {urlsplit(url).scheme: proxy} if proxy else {}
    return urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
