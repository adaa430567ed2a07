"""A digest of each task's content: what the agent is given, and what its patch is graded by.

It is the same on any machine and in later releases. So it covers a fixed list of fields, and no path of this machine.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from appliance.records import Task
from appliance.sandbox.workspace.repository import in_git, list_files
from appliance.tasks.detection import task_files_among
from appliance.utils.git import git
from appliance.utils.hashing import content_digest, digest

TaskDigests = dict[str, str]
"""The digest of each task, by its id."""

# Stored digests rest on this list, so it never changes. It leaves out the commands that only we spell.
_TEXT_FIELDS = (
    "problem",
    "patch",
    "test_patch",
    "setup_patch",
    "function",
    "image",
    "workdir",
    "test_command",
    "visible_test_command",
    "install_command",
)
_TEST_LISTS = ("fail_to_pass", "pass_to_pass", "must_fail")


def task_digests(tasks: Sequence[Task]) -> TaskDigests:
    """Return the digest of each task. Each repository is read once, however many tasks share it."""
    checkouts = {_checkout_of(task) for task in tasks}
    repositories = {checkout: _repository_digest(*checkout) for checkout in checkouts}
    return {task.id: _task_digest(task, repositories[_checkout_of(task)]) for task in tasks}


def folder_digest(folder: Path, names: Iterable[Path]) -> str:
    """Return the digest of some files of a folder: their relative names, their content and whether they can be run."""
    return digest(sorted((str(name), _file_state(folder / name)) for name in names))


def files_under(folder: Path) -> list[Path]:
    """Return the relative names of a folder's files, without git's and Python's own."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [name for name in names if not {".git", "__pycache__"}.intersection(name.parts)]


def _checkout_of(task: Task) -> tuple[Path | None, str, Path | None]:
    return task.repo_path, task.base_commit, task.file


def _task_digest(task: Task, repository: str) -> str:
    texts = [getattr(task, name) or "" for name in _TEXT_FIELDS]
    tests = [sorted(getattr(task, name)) for name in _TEST_LISTS]
    harbor = folder_digest(task.harbor_folder, files_under(task.harbor_folder)) if task.harbor_folder else ""
    return digest((texts, tests, float(task.test_timeout), repository, harbor))


def _repository_digest(repo_path: Path | None, commit: str, task_file: Path | None) -> str:
    if repo_path is None:
        return commit
    repo = repo_path.resolve()
    # Admission says what is wrong with a repository that cannot be read.
    with suppress(OSError):
        if commit and in_git(repo):
            return git(repo, "rev-parse", "--verify", "--end-of-options", f"{commit}:./").stdout.decode().strip()
        names = list(list_files(repo))
        # No task file is copied for the agent, so an edit to another row changes nothing for this task.
        hidden = {repo / name for name in task_files_among(repo, names)}
        if task_file:
            hidden.add(task_file.resolve())
        return folder_digest(repo, (name for name in names if repo / name not in hidden))
    return ""


def _file_state(path: Path) -> tuple[str, bool]:
    """Return a file's digest or a link's target, and whether it can be run."""
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return os.readlink(path), False
    content = content_digest(path) if stat.S_ISREG(mode) else ""
    return content, bool(mode & stat.S_IXUSR)
