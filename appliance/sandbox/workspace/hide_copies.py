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
from appliance.sandbox.guest.copies import INSTALLED, archives, import_roots, replacements

_SURVEY_SECONDS = 1800
_FINDER_FILE = "appliance_new_modules.pth"
_FINDER_SOURCE = """\
import os, sys
from importlib.machinery import PathFinder
class NewModuleFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        files = [os.path.join(folder, "__init__.py") for folder in path or () if isinstance(folder, str)]
        originals = [os.path.dirname(os.path.realpath(file)) for file in files if os.path.islink(file)]
        return PathFinder.find_spec(name, originals) if originals else None
sys.meta_path.append(NewModuleFinder)
"""
_FINDER = f"import sys; sys.version_info >= (3, 5) and eval(compile({_FINDER_SOURCE!r}, '<finder>', 'exec'), {{}})\n"
"""Python runs this line at start-up. An installed package that holds built files is linked to the repository file by
file, so a module that a fix adds has no link. This finds it beside the package's real `__init__.py`."""


@dataclass(frozen=True)
class ImageFixups:
    """The changes that each sandbox of an image gets before its first command."""

    links: list[FileChange]
    """Links into the repository, and removals."""
    hooks: list[FileChange]
    """The files that tell each Python how many cores it has, and where the modules that a fix adds are."""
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
    hooks += [FileChange(path, REGULAR, _FINDER.encode()) for path in _finder_files(found["links"])]
    return ImageFixups(links, hooks, found["covered"])


def copies_in(folder: Path, repo: Path) -> dict[str, str | None]:
    """Find the copies of a repository's code on the host. `folder` is its Python environment, or the repository."""
    copies = replacements(str(repo), import_roots(str(folder)))
    if folder == repo:
        copies |= dict.fromkeys(archives(str(repo)))
    return {path: original for path, original in copies.items() if _lies_in(Path(path), folder)}


def take_built_files(copies: Mapping[str, str | None], repo: Path) -> None:
    """Copy what a build added to an installed package into the repository's own, as an editable install would have.

    The installed package can then be one link, through which every file that a fix adds is seen.
    """
    for path, original in copies.items():
        if not (original and path.endswith("/__init__.py")):
            continue
        package = Path(path).parent
        built = [file for file in _files_below(package) if copies.keys().isdisjoint(map(str, [file, *file.parents]))]
        site = next((folder for folder in package.parents if folder.name in INSTALLED), package.parent)
        # The extensions of a published wheel look for their libraries beside the installed package.
        if any(file.suffix == ".so" for file in built) and any(site.glob("*.libs")):
            continue
        for file in built:
            target = Path(original).parent / file.relative_to(package)
            if _lies_in(target, repo) and not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, target, follow_symlinks=False)


def _files_below(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _lies_in(path: Path, folder: Path) -> bool:
    """Return whether a path is inside a folder. An install may have made links that lead anywhere on the host."""
    return path.parent.resolve().is_relative_to(folder.resolve())


def hide(copies: Mapping[str, str | None], repo: Path, seen_at: str) -> None:
    """Remove each copy, or replace it with a link into the repository, which the sandbox sees at `seen_at`."""
    for path, original in copies.items():
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
        if original:
            os.symlink(Path(seen_at, Path(original).relative_to(repo)), path)
    for path in _finder_files(copies):
        Path(path).write_text(_FINDER)


def _finder_files(copies: Mapping[str, str | None]) -> set[str]:
    """Return a place for the finder in each site-packages that holds a package which is linked file by file."""
    linked = [Path(path) for path, original in copies.items() if original and path.endswith("/__init__.py")]
    return {str(site / _FINDER_FILE) for path in linked for site in path.parents if site.name in INSTALLED}
