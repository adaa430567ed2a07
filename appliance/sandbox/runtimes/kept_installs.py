"""The installs that tasks with `keep_install` leave for later runs, and the eviction of a repository's old ones.

Beside each install lies a file that names its repository. Every process that uses the install holds a shared lock on
that file, and its time of modification is the install's last use.
"""

import fcntl
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

from appliance.sandbox.scratch import make_private
from appliance.utils.files import new_folder, remove_tree
from appliance.utils.locks import file_lock, try_lock
from appliance.utils.paths import home

_KEPT_FOR_EACH_REPOSITORY = 8


class KeptInstall:
    """The place of one install in the cache. No process evicts it before `release` is called or this object is gone."""

    def __init__(self, key: str, repository: Path | None) -> None:
        self.folder = home() / "cache" / f"installed-{key}"
        self._repository = os.fsencode(repository or "-")
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        users = os.open(self.folder.with_suffix(".users"), os.O_WRONLY | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, os.close, users)
        fcntl.flock(users, fcntl.LOCK_SH)
        os.write(users, self._repository)

    def store(self, source: Path) -> None:
        """Move an install here, unless another process was quicker, and evict the repository's oldest.

        It can be moved because sandboxes see it at the same paths wherever it lies.
        """
        with file_lock(self.folder.with_suffix(".lock"), "another process to keep an installed environment"):
            if not self.folder.is_dir():
                with new_folder(self.folder) as new:
                    make_private(new)
                    for name in ("repo", "env"):
                        shutil.move(source / name, new / name)
        remove_tree(source)
        for users in self._newest_first()[_KEPT_FOR_EACH_REPOSITORY:]:
            _evict_if_idle(users)

    def _newest_first(self) -> list[Path]:
        """Return the users' file of each install of this repository."""
        files = [
            users
            for users in self.folder.parent.glob("installed-*.users")
            if users.with_suffix("").is_dir() and users.read_bytes() == self._repository
        ]
        return sorted(files, key=lambda users: users.stat().st_mtime_ns, reverse=True)


def _evict_if_idle(users: Path) -> None:
    folder = users.with_suffix("")
    with users.open() as file, suppress(FileNotFoundError):
        if try_lock(file):
            # It is renamed first, so that a kill cannot leave half an install under its name.
            doomed = folder.with_suffix(".evicted")
            remove_tree(doomed)
            remove_tree(folder.rename(doomed))
