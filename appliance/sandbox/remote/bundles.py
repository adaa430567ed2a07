"""Bundles: folders that are packed for a worker, which keeps each under the digest of its files."""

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
from appliance.utils.paths import PACKAGE, shipped_path


@dataclass(frozen=True)
class Bundle:
    """A folder as a tar file, and the digest of its files."""

    digest: str
    archive: Path


def repository_bundle(task: Task, scratch: Path) -> Bundle:
    """Pack just what a sandbox on this machine would hold: no history, no ignored file and no task file."""
    repo = private_folder(scratch) / "repo"
    copy_repository(task, repo)
    tree = git(repo, "rev-parse", "HEAD^{tree}").stdout.decode().strip()
    bundle = Bundle(tree, _pack(_files_in(repo), repo.parent))
    remove_tree(repo)
    return bundle


def folder_bundle(folder: Path, scratch: Path) -> Bundle:
    return _make_bundle(_files_in(folder), scratch)


def code_bundle(scratch: Path) -> Bundle:
    """Pack our own code, laid out as a checkout, with the scripts that build its environment."""
    setup = shipped_path("setup")
    files = {f"appliance/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
    files |= {
        f"setup/{path.relative_to(setup)}": path
        for pattern in ("*.sh", "*.py", "locks/base.txt")
        for path in setup.glob(pattern)
    }
    return _make_bundle({name: path for name, path in files.items() if "/_shipped/" not in name}, scratch)


def _files_in(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def _make_bundle(files: Mapping[str, Path], scratch: Path) -> Bundle:
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
        digest.update(repr((name, path.lstat().st_mode & 0o170100, len(content))).encode() + content)
    return Bundle(digest.hexdigest()[:24], _pack(files, private_folder(scratch)))


def _pack(files: Mapping[str, Path], folder: Path) -> Path:
    with tarfile.open(folder / "bundle.tar.gz", "w:gz", compresslevel=1) as archive:
        for name, path in sorted(files.items()):
            # Otherwise a hard link would refer to an earlier entry, which a reader has to seek.
            archive.inodes.clear()  # type: ignore[attr-defined]
            archive.add(path, name)
    return folder / "bundle.tar.gz"
