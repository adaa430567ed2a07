"""A user's project, and the copy of it that tasks are made from. The project itself is only ever read."""

import os
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.install.archives import extract
from appliance.sandbox.workspace.repository import begin_history, copy_file, in_git, listed_files
from appliance.tasks.detection import task_files_among
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import MIB
from appliance.utils.git import git
from appliance.utils.progress import Progress
from appliance.utils.text import one_line, without_credentials

_MAX_FILES, _MAX_MIB = 100_000, 1024
_CLONE_SECONDS = 3600
_BUILT = re.compile(r"build/(lib|bdist)(\.[^/]*)?/.*|(dist/)?[^/]*\.(whl|egg|tar\.gz)|dist/[^/]*\.zip")
"""These hold the code without its bug."""
_URL = re.compile(r"(https?|ssh|git|file)://.+|\w[\w.-]*@[\w.-]+:.+")


@dataclass(frozen=True)
class Project:
    name: str
    folder: Path
    copy: Path
    digest: str
    """Of the copy's files."""

    @property
    def has_history(self) -> bool:
        return in_git(self.folder)


def copied(where: str, scratch: Path, progress: Progress) -> Project:
    name = re.sub(r"\.(git|tar\.\w+|tgz)$", "", re.split("[/:]", where.rstrip("/"))[-1])
    if os.path.isdir(where):
        folder = Path(where).resolve()
        name = folder.name
    elif os.path.isfile(where):
        folder = _unpacked(Path(where), scratch / "unpacked")
    elif _URL.fullmatch(where):
        folder = _cloned(where, scratch / "clone", progress)
    else:
        cause = f"{one_line(without_credentials(where))!r} is no folder, archive or git URL."
        raise UserError(
            cause,
            "Give the top folder of a Python project, its source distribution as a .tar.gz file, "
            "or its address, such as https://HOST/NAME.git.",
        )
    progress("Copying the project")
    (copy := scratch / "repo").mkdir()
    try:
        for path in _wanted(folder):
            copy_file(folder / path, copy / path)
        begin_history(copy)
    except OSError as error:
        raise UserError(f"Cannot copy {folder}: {error}", "Check that you can read all of it.") from error
    digest = git(copy, "rev-parse", "HEAD^{tree}").stdout.decode().strip()
    return Project(re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-_")[:40] or "project", folder, copy, digest)


def is_secret(name: str) -> bool:
    return bool(re.fullmatch(r"\.env(\.(?!example|sample|template).*)?|\.envrc|\.netrc|\.pypirc", name))


def _wanted(folder: Path) -> list[Path]:
    """What git would commit, less virtual environments, built copies, task files and the usual files of secrets."""
    files = list(listed_files(folder))
    environments = {path.parent for path in files if path.name == "pyvenv.cfg"}
    files = [path for path in files if environments.isdisjoint(path.parents) and not is_secret(path.name)]
    task_files = set(task_files_among(folder, files))
    files = [path for path in files if not _BUILT.fullmatch(str(path)) and path not in task_files]
    if len(files) > _MAX_FILES or sum((folder / path).lstat().st_size for path in files) > _MAX_MIB * MIB:
        raise UserError(
            f"{folder} is over the limit of {_MAX_FILES:,} files or {_MAX_MIB} MiB.",
            "Give the project's own folder, and list its data and build products in .gitignore.",
        )
    if not any(path.suffix == ".py" for path in files):
        raise UserError(f"{folder} has no Python file that git would keep.", "Give the top folder of a Python project.")
    return files


def _unpacked(file: Path, folder: Path) -> Path:
    try:
        with tarfile.open(file) as archive:
            size = 0
            for count, member in enumerate(archive):
                if count >= _MAX_FILES or (size := size + member.size) > _MAX_MIB * MIB:
                    raise UserError(f"{file} is over the limit of {_MAX_FILES:,} files or {_MAX_MIB} MiB.")
            folder.mkdir()
            extract(archive, folder, lambda name: "" if ".git" in name.split("/") else name)
    except (tarfile.TarError, EOFError, OSError, KeyError, InfraError) as error:
        fix = "Give a folder, a git URL, or a source distribution that ends in .tar.gz."
        raise UserError(f"{file} is not a tar archive that can be unpacked.", fix) from error
    inside = list(folder.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink() else folder


def _cloned(url: str, folder: Path, progress: Progress) -> Path:
    if url != without_credentials(url) and not re.match(r"ssh://[^:@]+@", url):
        raise UserError("The URL holds a user name or a password.", "Remove it. Your git credentials are used.")
    progress(f"Cloning {url}")
    try:
        command: list[str | Path] = ["git", "clone", "--quiet", "--", url, folder]
        run_command("git clone", command, seconds=_CLONE_SECONDS, env={**os.environ, "GIT_TERMINAL_PROMPT": "0"})
    except CommandFailed as error:
        raise UserError(error.cause, "Check the URL, or clone it yourself and give the folder.") from error
    try:
        command = ["git", "-C", folder, "submodule", "--quiet", "update", "--init", "--recursive"]
        run_command("git submodule", command, seconds=_CLONE_SECONDS, env={**os.environ, "GIT_TERMINAL_PROMPT": "0"})
    except CommandFailed as error:
        # Many are only for the documentation. If the tests need this one, the build stops at them.
        progress(f"A submodule stays empty. {error.cause}")
    return folder
