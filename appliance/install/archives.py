"""Unpacks an archive whose checksum has been checked, so that any user can read and run what it holds."""

import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

from appliance.errors import InfraError


def extract(archive: tarfile.TarFile, folder: Path, place: Callable[[str], str]) -> None:
    """`place` gives the name in `folder` for each name in the archive, or nothing to leave it out."""
    top = folder.resolve()
    for member in archive:
        if member.isdir() or not (name := place(member.name)):
            continue
        if not (target := folder / name).resolve().is_relative_to(top):
            raise InfraError(f"A package holds {member.name!r}, which lies outside its folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if member.issym():
            target.symlink_to(member.linkname)
        elif content := archive.extractfile(member):
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)
