"""Hides the other copies of a repository's code from the agent and the grader."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from appliance.records import REGULAR, SYMLINK, FileChange
from appliance.sandbox import cores
from appliance.sandbox.client import Sandbox
from appliance.sandbox.guest.copies import archives, import_roots, replacements

_SURVEY_SECONDS = 1800


@dataclass(frozen=True)
class ImageFixups:
    """The changes that each sandbox of an image gets before its first command."""

    links: list[FileChange]
    """Links into the repository, and removals."""
    hooks: list[FileChange]
    """The files that tell each Python how many cores it has."""
    covered: list[str]
    """Folders to show as empty. Removing their files for each sandbox would be slow."""


async def survey_image(sandbox: Sandbox) -> ImageFixups:
    """Have the guest look through its image for copies of the repository's code, and return what to change."""
    found = json.loads((await sandbox.call("survey", seconds=_SURVEY_SECONDS))[0])
    links = [
        FileChange(path, SYMLINK, os.fsencode(target)) if target else FileChange(path)
        for path, target in found["links"].items()
    ]
    hooks = [FileChange(f"{site}/{cores.HOOK_FILE}", REGULAR, cores.HOOK.encode()) for site in found["sites"]]
    return ImageFixups(links, hooks, found["covered"])


def copies_in(folder: Path, repo: Path) -> dict[str, str | None]:
    """Find the copies of a repository's code on the host. `folder` is its Python environment, or the repository."""
    copies = replacements(str(repo), import_roots(str(folder)))
    if folder == repo:
        copies |= dict.fromkeys(archives(str(repo)))
    return copies


def hide(copies: Mapping[str, str | None], repo: Path, seen_at: str) -> None:
    """Remove each copy, or replace it with a link into the repository, which the sandbox sees at `seen_at`."""
    for path, original in copies.items():
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
        if original:
            os.symlink(Path(seen_at, Path(original).relative_to(repo)), path)
