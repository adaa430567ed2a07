"""Applies a task's `setup_patch` to a copy of its repository, so that nothing but the code shows where the bug is."""

import os
import time
from contextlib import suppress
from pathlib import Path

from appliance.errors import TaskError
from appliance.records import SYMLINK, FileChange, Task
from appliance.sandbox.workspace.patches import PatchError, apply_patch, read_file_in, touched_paths, write_files
from appliance.sandbox.workspace.repository import begin_history
from appliance.utils.files import remove_tree


def apply_setup_patch(task: Task, repo: Path) -> None:
    repo = repo.resolve()
    patch = task.setup_patch.encode(errors="replace")
    try:
        originals = [read_file_in(repo, path) for path in touched_paths(patch)]
        _write(repo, list(zip(originals, apply_patch(patch, originals), strict=True)))
        for folder in (repo / ".git", *repo.rglob("__pycache__")):
            remove_tree(folder)
        # Otherwise `ls -t` would list the faulty file first.
        now = time.time()
        for path in sorted(repo.rglob("*")):
            os.utime(path, (now, now), follow_symlinks=False)
        begin_history(repo)
    except PatchError as error:
        raise TaskError(f"The setup_patch of {task.id} does not apply: {error}", "Correct the task.") from error


def _write(repo: Path, changes: list[tuple[FileChange, FileChange]]) -> None:
    new = []
    for before, after in changes:
        path = repo / after.path
        if before.mode == after.mode and after.mode not in (0, SYMLINK):
            # In place, it keeps its inode and its time of birth.
            path.write_bytes(after.data)
            continue
        new.append(after)
        if before.mode:
            path.unlink()
            with suppress(OSError):
                os.removedirs(path.parent)
    write_files(repo, new)
