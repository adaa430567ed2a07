"""Copying a task's repository without its history, its ignored files or the task file."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from appliance.errors import SandboxError
from appliance.git import git
from appliance.home import home
from appliance.records import Task
from appliance.text import one_line


def copy_repository(task: Task, target: Path) -> None:
    if task.image:
        raise SandboxError(
            f"The task {task.id} needs the image {task.image}, and this release runs no images.",
            "Give the task a `repo_path` instead.",
        )
    target.mkdir(parents=True)
    if task.repo_path is None:
        return
    repo = task.repo_path.resolve()
    try:
        if task.base_commit and (repo / ".git").exists():
            _check_out(repo, task.base_commit, target)
        else:
            for name in _files(repo):
                _copy(repo / name, target / name)
        if task.file and task.file.resolve().is_relative_to(repo):
            (target / task.file.resolve().relative_to(repo)).unlink(missing_ok=True)
    except OSError as error:
        raise SandboxError(f"Cannot copy the repository {repo}: {error}") from error


def remove_tree(folder: Path) -> None:
    """Remove `folder`, including what sandboxed code made read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        folder.chmod(0o700)
        for parent, folders, _ in os.walk(folder):
            for name in folders:
                if not (path := Path(parent, name)).is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _check_out(repo: Path, commit: str, target: Path) -> None:
    index = target.with_name(f"{target.name}.index")
    for arguments in (("read-tree", "--end-of-options", commit), ("checkout-index", "--all", f"--prefix={target}/")):
        done = git(repo, *arguments, GIT_INDEX_FILE=str(index))
        if done.returncode:
            said = one_line(done.stderr.decode(errors="replace"))
            raise SandboxError(f"Cannot check out {one_line(commit)} of {repo}: {said}", "Correct `base_commit`.")
    index.unlink()


def _files(repo: Path) -> Iterator[Path]:
    """Git's ignore rules are honoured, because ignored files are where secrets and virtual environments lie."""
    if (repo / ".git").exists():
        listed = git(repo, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        if listed.returncode:
            raise OSError(one_line(listed.stderr.decode(errors="replace")))
        names = sorted({os.fsdecode(name) for name in listed.stdout.split(b"\0") if name})
    else:
        names = [name for name in os.listdir(repo) if name != "__pycache__"]
    ours = home().resolve() if home().resolve().is_relative_to(repo) else None
    for name in names:
        if ours and (repo / name).is_relative_to(ours):
            continue
        if (repo / name).is_dir() and not (repo / name).is_symlink():
            yield from (name / each for each in _files(repo / name))
        elif os.path.lexists(repo / name):
            yield Path(name)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        target.symlink_to(source.readlink())
    elif stat.S_ISREG(mode):
        shutil.copyfile(source, target)
        target.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
