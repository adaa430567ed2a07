"""Unpacks an archive whose checksum has been checked, so that any user can read and run what it holds."""

import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

from appliance.errors import InfraError


def extract(archive: tarfile.TarFile, folder: Path, rename: Callable[[str], str]) -> None:
    """Unpack an archive into `folder`. `rename` gives each member's name there, or nothing to leave it out."""
    root = folder.resolve()
    for member in archive:
        name = "" if member.isdir() else rename(member.name)
        if not name:
            continue
        target = folder / name
        if not target.resolve().is_relative_to(root):
            raise InfraError(f"A package holds {member.name!r}, which lies outside its folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if member.issym():
            target.symlink_to(member.linkname)
        elif content := archive.extractfile(member):
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)
