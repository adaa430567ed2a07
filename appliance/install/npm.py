"""Unpacks pinned npm packages, without npm. None of a package's scripts is run."""

import base64
import hashlib
import http.client
import os
import tarfile
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import IO

from appliance.errors import InfraError
from appliance.install.archives import extract
from appliance.utils.progress import Progress
from appliance.utils.text import one_line, without_credentials

MIRROR_VARIABLE = "NPM_CONFIG_REGISTRY"
_REGISTRY = "https://registry.npmjs.org"
_SILENCE_SECONDS = 60
_DOWNLOAD_SECONDS = 3600
_MOST_BYTES = 1 << 30


def unpack(path: str, integrity: str, folder: Path, progress: Progress) -> None:
    """`path` is the tarball's inside the registry, and `integrity` is as in npm's own locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        _download(path, integrity, file, progress)
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            extract(archive, folder, lambda name: name.partition("/")[2])


def _download(path: str, integrity: str, file: IO[bytes], progress: Progress) -> None:
    registry = os.environ.get(MIRROR_VARIABLE) or os.environ.get(MIRROR_VARIABLE.lower()) or _REGISTRY
    url = f"{registry.rstrip('/')}/{path}"
    if url != without_credentials(url):
        raise InfraError(f"{MIRROR_VARIABLE} holds a user name or password, which is not supported.")
    digest, deadline = hashlib.sha512(), time.monotonic() + _DOWNLOAD_SECONDS
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
            total = int(response.headers.get("Content-Length") or 0)
            while file.tell() <= _MOST_BYTES and (chunk := response.read1(1 << 20)):
                file.write(chunk)
                digest.update(chunk)
                progress(f"Downloading {Path(path).name}", file.tell(), total)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"not finished within {_DOWNLOAD_SECONDS} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InfraError(f"Cannot download {url}: {one_line(str(error))}.") from error
    if f"sha512-{base64.b64encode(digest.digest()).decode()}" != integrity:
        raise InfraError(f"{url} does not have the pinned checksum.")
