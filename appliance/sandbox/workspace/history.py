"""Replaces an image's git history, which may hold the fix, with one commit of the files as the agent finds them."""

import asyncio
import posixpath
import shlex
from dataclasses import dataclass
from pathlib import Path

from appliance.records import REGULAR, FileChange
from appliance.sandbox.client import Sandbox, split_paths
from appliance.sandbox.runtime import run_setup_command
from appliance.sandbox.workspace.repository import GIT_CONFIG
from appliance.utils.files import open_to_all

OBJECTS = "/.appliance/objects"
# Some packages work out their version from the last tag.
_READ_OLD_HISTORY = """cd {side}; : >tag >tracked >exclude; cd - >/dev/null; export HOME={side} GIT_CONFIG_NOSYSTEM=1
git describe --tags --abbrev=0 >"$HOME/tag"; git ls-files -zci --exclude-standard >"$HOME/tracked"
cat .git/info/exclude >"$HOME/exclude"; command -v git"""
_BUILD_NEW_HISTORY = """set -e; export HOME={side} GIT_CONFIG_NOSYSTEM=1
git init -q --template=; cat "$HOME/config" >>.git/config; mkdir -p .git/info; cp "$HOME/exclude" .git/info/
git -c core.bigFileThreshold=1 add --all; git update-index -z --add --remove --stdin <"$HOME/tracked" || true
git commit -q --allow-empty -m Start; if [ -s "$HOME/tag" ]; then git tag -am Start "$(cat "$HOME/tag")"; fi
git repack -adq --window=0; git pack-refs --all
cd .git; printf '%s\\0' HEAD config index packed-refs info/exclude objects/pack/* >"$HOME/files"
"""


@dataclass(frozen=True)
class GitHistory:
    """The git history to remove from each sandbox of a task, and the one to put in its place."""

    old: list[str]
    """The image's own .git folders."""
    tracked: frozenset[str]
    """The files that it tracked although a rule ignores them."""
    excluded: bytes
    """The content of its .git/info/exclude."""
    files: dict[str, bytes]
    """The new .git but for its objects, which are mounted. Empty if the image has no git."""


async def record_history(sandbox: Sandbox, workdir: str, objects: Path, task_id: str) -> GitHistory:
    """Build the new history in a sandbox that is thrown away, and copy its objects to the host."""
    side = await sandbox.create_side_folder({".gitconfig": b"[safe]\ndirectory = *\n", "config": GIT_CONFIG.encode()})
    has_git = not (await sandbox.run(_READ_OLD_HISTORY.format(side=shlex.quote(side)))).exit_code
    old = await sandbox.mark_unchanged()
    while workdir != "/":
        workdir = posixpath.dirname(workdir)
        old.append(posixpath.join(workdir, ".git"))
    tracked = frozenset(split_paths(await read_whole_file(sandbox, f"{side}/tracked")))
    excluded = await read_whole_file(sandbox, f"{side}/exclude")
    history = GitHistory(old=old, tracked=tracked, excluded=excluded, files={})
    await replace_history(sandbox, history)
    (objects / "pack").mkdir(parents=True)
    if has_git:
        await run_setup_command(
            sandbox, _BUILD_NEW_HISTORY.format(side=shlex.quote(side)), f"new git history of {task_id}"
        )
        for name in split_paths(await read_whole_file(sandbox, f"{side}/files")):
            if not name.startswith("objects/"):
                history.files[name] = await read_whole_file(sandbox, f".git/{name}")
                continue
            with (objects / "pack" / posixpath.basename(name)).open("wb") as file:
                async for piece in sandbox.read_pieces(f".git/{name}"):
                    await asyncio.to_thread(file.write, piece)
        history.files.update({"objects/info/alternates": f"{OBJECTS}\n".encode(), "refs/heads/.keep": b""})
    open_to_all(objects)
    return history


async def replace_history(sandbox: Sandbox, history: GitHistory) -> None:
    new = (FileChange(f".git/{name}", REGULAR, data) for name, data in history.files.items())
    removals = (FileChange(path) for path in history.old)
    await sandbox.write_anywhere(*removals, *new)


async def read_whole_file(sandbox: Sandbox, path: str) -> bytes:
    """Read a file of any size, from anywhere in the sandbox."""
    return b"".join([piece async for piece in sandbox.read_pieces(path)])
