"""The files of a repository at a pinned commit, with patches applied. A folder that exists is complete."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from appliance.errors import InfraError
from appliance.trainers.slime.stack.pins import Repository
from appliance.trainers.slime.stack.steps import log, making, reporter
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import new_folder
from appliance.utils.git import git
from appliance.utils.progress import Progress
from appliance.utils.text import one_line

_FETCH_SECONDS = 3600
_LOGIN = re.compile(r"(https?://)([^/:]*):?([^/]*)@(.*)", re.DOTALL)
# Git hands an address to its helpers on their command line, so a login travels in the environment instead.
_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$MIRROR_USER" "$MIRROR_PASSWORD"; }; f'
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


def check_out(
    name: str, pin: Repository, variable: str, folder: Path, patches: Sequence[Path], progress: Progress
) -> None:
    """`variable` may name another address."""
    if folder.exists():
        return
    with making(folder):
        if folder.exists():
            return
        with new_folder(folder) as partial:
            _git(partial, "init", "--quiet")
            try:
                _fetch(f"Fetching {name}", os.environ.get(variable, "").strip() or pin.url, pin, partial, progress)
            except CommandFailed as error:
                raise InfraError(
                    error.cause,
                    f"Check the network, or set {variable} to a mirror or a local clone with the commit {pin.commit}.",
                ) from error
            progress(f"Unpacking {name}")
            _git(partial, "checkout", "--quiet", "--detach", pin.commit)
            shutil.rmtree(partial / ".git")
            for patch in patches:
                progress(f"Applying {patch.name}")
                if refusal := apply(patch, partial):
                    raise InfraError(
                        f"{patch} does not apply to {name}: {refusal}",
                        "Remove the checkout of Slime that it lies in, then launch again.",
                    )
        log.info("%s at %s is in %s", name, pin.commit, folder)


def apply(patch: Path, folder: Path, *options: str) -> str:
    """Changes all or nothing. Returns git's reason for refusing, if it does."""
    # Below the top of some other repository, git would skip every file and report success.
    done = git(folder, "apply", "--whitespace=nowarn", *options, str(patch), GIT_DIR=os.devnull)
    return one_line(done.stderr.decode(errors="replace") or "git failed", 400) if done.returncode else ""


def _fetch(what: str, address: str, pin: Repository, folder: Path, progress: Progress) -> None:
    """With the user's own git settings, which may name a proxy or certificates."""
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    env |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    command = ["git", "-C", str(folder), "-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=120"]
    command += ["-c", "gc.auto=0", "-c", "maintenance.auto=false"]
    if login := _LOGIN.fullmatch(address):
        address = login[1] + login[4]
        env |= {"MIRROR_USER": unquote(login[2]), "MIRROR_PASSWORD": unquote(login[3])}
        command += ["-c", "credential.helper=", "-c", f"credential.helper={_HELPER}"]
    elif os.path.exists(local := os.path.expanduser(address)):
        address = os.path.abspath(local)

    def fetch(*arguments: str) -> None:
        words = [*command, "fetch", "--no-tags", *arguments]
        run_command(what, words, seconds=_FETCH_SECONDS, env=env, report=reporter(what, progress))

    try:
        fetch("--depth=1", "--", address, pin.commit)
    except CommandFailed as error:
        if not re.search("unadvertised object|support shallow", error.cause):
            raise
        # A plain file server, or an old git, gives whole branches or nothing.
        fetch("--", address, "+refs/heads/*:refs/mirror/heads/*", "+refs/tags/*:refs/mirror/tags/*")
        if git(folder, "cat-file", "-e", pin.commit).returncode:
            raise CommandFailed(f"{what} failed: the repository lacks the pinned commit.") from error


def _git(folder: Path, *arguments: str) -> None:
    if (done := git(folder, *arguments)).returncode:
        said = one_line(done.stderr.decode(errors="replace"), 400)
        raise InfraError(f"`git {arguments[0]}` failed in {folder}: {said}", "Check the free disk space.")
