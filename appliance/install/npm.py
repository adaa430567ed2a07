"""Unpacks pinned npm packages, without npm. None of a package's scripts is run."""

import base64
import os
import tarfile
from pathlib import Path

from appliance.install.archives import extract
from appliance.install.packages import Checksum, fetched_package, mirror_url
from appliance.utils.progress import Progress

MIRROR_VARIABLE = "NPM_CONFIG_REGISTRY"
_REGISTRY = "https://registry.npmjs.org"


def unpack(path: str, integrity: str, folder: Path, progress: Progress) -> None:
    """Download the tarball at `path` in the registry, and unpack it. `integrity` is as in npm's own locks."""
    registry = os.environ.get(MIRROR_VARIABLE) or os.environ.get(MIRROR_VARIABLE.lower()) or _REGISTRY
    algorithm, _, digest = integrity.partition("-")
    checksum = Checksum(algorithm, base64.b64decode(digest).hex())
    folder.mkdir(parents=True, exist_ok=True)
    url = mirror_url(registry, path, MIRROR_VARIABLE)
    with fetched_package(url, checksum, progress) as file, tarfile.open(file) as archive:
        extract(archive, folder, lambda name: name.partition("/")[2])
