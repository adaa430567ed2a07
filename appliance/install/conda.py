"""Takes files out of pinned conda-forge packages, without conda."""

import hashlib
import http.client
import io
import os
import sys
import tarfile
import time
import urllib.request
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from appliance.errors import InfraError
from appliance.install.archives import extract
from appliance.utils.progress import Progress
from appliance.utils.text import one_line, without_credentials

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIRROR_VARIABLE = "APPLIANCE_CONDA_FORGE"
_CHANNEL = "https://conda.anaconda.org/conda-forge"
_SILENCE_SECONDS = 30
_DOWNLOAD_SECONDS = 300
_SLOWEST_BYTES_A_SECOND = 50_000


@dataclass(frozen=True)
class CondaPackage:
    path: str  # Inside the channel.
    size: int
    sha256: str
    files: Mapping[str, str] = field(default_factory=dict)  # From the name in the package to the name that we give it.


def unpack(package: CondaPackage, folder: Path, progress: Progress) -> None:
    with _opened(package, progress) as archive:
        for member, name in package.files.items():
            content = archive.extractfile(member)
            assert content, f"{member} is not a file in {package.path}"
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.read())
            target.chmod(0o755)


def unpack_tree(package: CondaPackage, folder: Path, place: Callable[[str], str], progress: Progress) -> None:
    """`place` gives the name in `folder` for each name in the package, or nothing to leave it out."""
    with _opened(package, progress) as archive:
        extract(archive, folder, place)


@contextmanager
def _opened(package: CondaPackage, progress: Progress) -> Iterator[tarfile.TarFile]:
    payload = _download(package, progress)
    if package.path.endswith(".conda"):
        with zipfile.ZipFile(io.BytesIO(payload)) as outer:
            payload = zstd.decompress(outer.read(next(name for name in outer.namelist() if name.startswith("pkg-"))))
    with tarfile.open(fileobj=io.BytesIO(payload)) as archive:
        yield archive


def address(path: str) -> str:
    url = f"{(os.environ.get(MIRROR_VARIABLE) or _CHANNEL).rstrip('/')}/{path}"
    if url != without_credentials(url):
        raise InfraError(f"{MIRROR_VARIABLE} holds a user name or password, which is not supported.")
    return url


def _download(package: CondaPackage, progress: Progress) -> bytes:
    url = address(package.path)
    seconds = _DOWNLOAD_SECONDS + package.size // _SLOWEST_BYTES_A_SECOND
    deadline = time.monotonic() + seconds
    data = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
            while len(data) <= package.size and (chunk := response.read1(1 << 16)):
                data += chunk
                progress(f"Downloading {Path(package.path).name}", min(len(data), package.size), package.size)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"not finished within {seconds} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InfraError(f"Cannot download {url}: {one_line(str(error))}.") from error
    if hashlib.sha256(data).hexdigest() != package.sha256:
        raise InfraError(f"{url} does not have the pinned checksum.")
    return bytes(data)
