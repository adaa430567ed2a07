"""Fetches a pinned package from a package registry or its mirror."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from urllib.request import url2pathname

import aiohttp
from yarl import URL

from appliance.errors import InfraError
from appliance.utils.download import RemoteFile, download
from appliance.utils.hashing import file_digest
from appliance.utils.http_client import network_errors, new_session, raise_if_transient, send
from appliance.utils.paths import home
from appliance.utils.progress import Progress
from appliance.utils.text import without_credentials

_TRIES = 3
_BASE_SECONDS = 300
_SLOWEST_BYTES_A_SECOND = 50_000
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class Checksum:
    """The digest that a file must have, with the name of its algorithm in `hashlib`."""

    algorithm: str
    hex_digest: str


def mirror_url(base: str, path: str, variable: str) -> str:
    """The address of `path` in a registry. `variable` is the one that may have named the registry."""
    url = f"{base.rstrip('/')}/{path}"
    if url != without_credentials(url):
        raise InfraError(f"{variable} holds a user name or password, which is not supported.")
    return url


@contextmanager
def fetched_package(url: str, checksum: Checksum, progress: Progress, size: int = 0) -> Iterator[Path]:
    """Yield a file with the content of `url`. Raises `InfraError` unless that has the pinned checksum."""
    if url.startswith("file:"):
        yield _package_in_folder(url, checksum)
        return
    label = f"Downloading {PurePosixPath(url).name}"
    remote = RemoteFile(
        name=url,
        get=partial(_get, url),
        hex_digest=checksum.hex_digest,
        algorithm=checksum.algorithm,
        most_bytes=size or _MOST_BYTES,
        is_size_exact=bool(size),
    )
    seconds = _BASE_SECONDS + remote.most_bytes // _SLOWEST_BYTES_A_SECOND
    home().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".download-", dir=home()) as folder:
        path = Path(folder, "package")
        transfer = download(
            remote, path, what=f"download {url}", progress=progress, on_bytes=partial(progress, label), tries=_TRIES
        )
        try:
            asyncio.run(asyncio.wait_for(transfer, seconds))
        except TimeoutError:
            raise InfraError(f"Cannot download {url}: not finished within {seconds} s.") from None
        yield path


def _package_in_folder(url: str, checksum: Checksum) -> Path:
    """Return the package's file in a mirror that is a folder of this machine."""
    path = Path(url2pathname(urlsplit(url).path))
    try:
        found = file_digest(path, checksum.algorithm)
    except OSError as error:
        raise InfraError(f"Cannot download {url}: {error.strerror}.") from error
    if found != checksum.hex_digest:
        raise InfraError(f"{url} does not have the pinned checksum.")
    return path


@asynccontextmanager
async def _get(url: str, headers: Mapping[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
    with network_errors(urlsplit(url).hostname or url):
        async with new_session() as session, await send(session, URL(url), headers, allow_http=True) as response:
            if response.status not in (200, 206, 416):
                raise_if_transient(response)
                raise InfraError(f"Cannot download {url}: {response.url.host} answers HTTP {response.status}.")
            yield response
