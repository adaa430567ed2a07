"""Takes files out of pinned conda-forge packages, without conda."""

import io
import os
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from appliance.install.archives import extract
from appliance.install.packages import Checksum, fetched_package, mirror_url
from appliance.utils.progress import Progress

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIRROR_VARIABLE = "APPLIANCE_CONDA_FORGE"
_CHANNEL = "https://conda.anaconda.org/conda-forge"


@dataclass(frozen=True)
class CondaPackage:
    """A pinned package of conda-forge."""

    path: str
    """Its path inside the channel."""
    size: int
    sha256: str
    files: Mapping[str, str] = field(default_factory=dict)
    """The files that `unpack` takes, from their name in the package to the name that we give them."""


def unpack(package: CondaPackage, folder: Path, progress: Progress) -> None:
    """Download a package, and write its `files` into `folder` as executables."""
    with _download_archive(package, progress) as archive:
        for member, name in package.files.items():
            content = archive.extractfile(member)
            assert content, f"{member} is not a file in {package.path}"
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.read())
            target.chmod(0o755)


def unpack_tree(package: CondaPackage, folder: Path, rename: Callable[[str], str], progress: Progress) -> None:
    """Download a package, and unpack it. `rename` gives each file's name in `folder`, or nothing to leave it out."""
    with _download_archive(package, progress) as archive:
        extract(archive, folder, rename)


@contextmanager
def _download_archive(package: CondaPackage, progress: Progress) -> Iterator[tarfile.TarFile]:
    with fetched_package(package_url(package.path), Checksum("sha256", package.sha256), progress, package.size) as file:
        payload = file.read_bytes()
    if package.path.endswith(".conda"):
        with zipfile.ZipFile(io.BytesIO(payload)) as outer:
            inner_name = next(name for name in outer.namelist() if name.startswith("pkg-"))
            payload = zstd.decompress(outer.read(inner_name))
    with tarfile.open(fileobj=io.BytesIO(payload)) as archive:
        yield archive


def package_url(path: str) -> str:
    """The URL of a file in conda-forge, or in the user's mirror of it."""
    return mirror_url(os.environ.get(MIRROR_VARIABLE) or _CHANNEL, path, MIRROR_VARIABLE)
