"""Runs git with none of the user's settings, so that results are the same on every machine."""

import os
import subprocess
from pathlib import Path

from appliance.errors import InfraError, SandboxError

_SECONDS = 600


def users_ignore_file(folder: Path) -> Path:
    """The user's global ignore file. It is the one setting of theirs that we follow, since it often covers secrets."""
    names = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
    variables = {"GIT_CONFIG_NOSYSTEM": "0"} | {name: os.environ[name] for name in names if name in os.environ}
    result = git(folder, "config", "--includes", "--path", "core.excludesFile", stdin=b"", **variables)
    if configured := result.stdout.rstrip(b"\n"):
        return Path(os.fsdecode(configured))
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")


def git(folder: Path, *arguments: str, stdin: bytes = b"", **variables: str) -> subprocess.CompletedProcess[bytes]:
    """Run git in `folder`, with `variables` added to a bare environment. The caller checks the exit status."""
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "LC_ALL": "C",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        **variables,
    }
    command = ["git", "-c", "safe.directory=*", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=environment, input=stdin, capture_output=True, timeout=_SECONDS)
    except FileNotFoundError as error:
        raise InfraError(f"Cannot run git in {folder}: {error}.", "Install git.") from error
    except subprocess.TimeoutExpired as error:
        raise InfraError(f"Waited {_SECONDS} s for `git {arguments[0]}` in {folder}.") from error
    if done.returncode < 0:
        raise SandboxError(f"`git {arguments[0]}` was killed by signal {-done.returncode}.")
    return done
