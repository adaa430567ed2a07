"""Folders on their way to another machine, where each is kept under the digest of its files."""

import hashlib
import os
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from appliance.records import Task
from appliance.sandbox.scratch import private_folder
from appliance.sandbox.workspace.repository import copy_repository
from appliance.utils.files import remove_tree
from appliance.utils.git import git
from appliance.utils.paths import PACKAGE, shipped


@dataclass(frozen=True)
class Bundle:
    digest: str
    archive: Path


def repository_bundle(task: Task, scratch: Path) -> Bundle:
    """Just what a sandbox on this machine would hold: no history, no ignored file and no task file."""
    copy_repository(task, repo := private_folder(scratch) / "repo")
    tree = git(repo, "rev-parse", "HEAD^{tree}").stdout.decode().strip()
    parcel = Bundle(tree, _packed(_files_in(repo), repo.parent))
    remove_tree(repo)
    return parcel


def folder_bundle(folder: Path, scratch: Path) -> Bundle:
    return _parcel(_files_in(folder), scratch)


def code_bundle(scratch: Path) -> Bundle:
    """Ourselves, laid out as a checkout, with what builds our environment."""
    setup = shipped("setup")
    files = {f"appliance/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
    files |= {
        f"setup/{path.relative_to(setup)}": path
        for each in ("*.sh", "*.py", "locks/base.txt")
        for path in setup.glob(each)
    }
    return _parcel({name: path for name, path in files.items() if "/_shipped/" not in name}, scratch)


def _files_in(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def _parcel(files: Mapping[str, Path], scratch: Path) -> Bundle:
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
        digest.update(repr((name, path.lstat().st_mode & 0o170100, len(content))).encode() + content)
    return Bundle(digest.hexdigest()[:24], _packed(files, private_folder(scratch)))


def _packed(files: Mapping[str, Path], folder: Path) -> Path:
    with tarfile.open(folder / "parcel.tar.gz", "w:gz", compresslevel=1) as archive:
        for name, path in sorted(files.items()):
            # Otherwise a hard link would refer to an earlier entry, which a reader has to seek.
            archive.inodes.clear()  # type: ignore[attr-defined]
            archive.add(path, name)
    return folder / "parcel.tar.gz"
