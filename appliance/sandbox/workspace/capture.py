"""Captures an agent's work: the files that it changed, without the by-products of its commands."""

import asyncio
import posixpath
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass

from appliance.records import FileChange
from appliance.sandbox.client import MAX_CHANGE_BYTES, Sandbox
from appliance.sandbox.pipe import MAX_CHANGED_FILES
from appliance.sandbox.workspace.gitignore import ignored_paths
from appliance.sandbox.workspace.references import ReferenceIndex

OpenSandbox = Callable[[], AbstractAsyncContextManager[Sandbox]]
GetPaths = Callable[[], Awaitable[Collection[str]]]


@dataclass(frozen=True)
class Capture:
    """The changes that are taken from an agent's sandbox to be graded."""

    changes: list[FileChange]
    left_out: Sequence[str] = ()
    """The changed files for which there was no room."""


async def capture(sandbox: Sandbox, untouched: OpenSandbox, fix_paths: GetPaths | None = None) -> Capture:
    """Return the files that changed in a sandbox. Files that git ignores are left out, unless the fix may need them.

    `untouched` opens a sandbox as this one began. `fix_paths` gives the files of a known fix.
    """
    old, new = await sandbox.touched_paths()
    untracked = {*old, *new}.difference(old if sandbox.tracked is None else sandbox.tracked)
    ignored: set[str] = set()
    if sandbox.ignore_rules and untracked:
        ignored.update(await asyncio.to_thread(ignored_paths, sandbox.ignore_rules, untracked))
    edited = [path for path in (*old, *new) if posixpath.basename(path) == ".gitignore"]
    if ignored and edited:
        # The agent may stop ignoring a file. It cannot hide one.
        with suppress(OSError):
            rules = {change.path: change.data for change in await sandbox.contents([*set(edited) - ignored])}
            ignored &= await asyncio.to_thread(ignored_paths, sandbox.ignore_rules | rules, ignored)
    if ignored and fix_paths:
        # Whatever the ignore rules say, a fix may need such files as the known one has.
        kinds = set(map(_kind, await fix_paths()))
        ignored = {path for path in ignored if _kind(path) not in kinds}
    paths = {*old, *new} - ignored
    result = await _read_within_limits(sandbox, untouched, paths, set(old))
    # The fix may also need the ignored files that its code names, and those that they name in turn.
    while ignored:
        referenced = await asyncio.to_thread(_referenced, ignored, result.changes)
        if not referenced:
            break
        paths = paths | referenced
        ignored = ignored - referenced
        result = await _read_within_limits(sandbox, untouched, paths, set(old))
    return result


def _kind(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1]


def _referenced(paths: set[str], changes: Sequence[FileChange]) -> set[str]:
    """Return those of `paths` that the changed files import or name."""
    names = ReferenceIndex(change for change in changes if not change.path.endswith(".gitignore"))
    return {path for path in paths if names.refers_to(path)}


async def _read_within_limits(sandbox: Sandbox, untouched: OpenSandbox, paths: set[str], old: set[str]) -> Capture:
    """Read the files at `paths`, or as many of them as the limits on a patch allow."""
    with suppress(OSError):
        return Capture(await sandbox.contents(sorted(paths)))
    # A formatter or a chmod touches every file, and changes few.
    if touched := sorted(paths & old):
        now = await sandbox.digests(touched)
        async with untouched() as original:
            before = await original.digests(touched)
        paths = paths - {path for path in touched if now[path] == before[path]}
    kept = _select_fitting(await sandbox.sizes(sorted(paths)), old)
    return Capture(await sandbox.contents(sorted(kept)), sorted(paths - kept))


def _select_fitting(sizes: dict[str, int], old: set[str]) -> set[str]:
    """Choose as many files as fit. Large ones and large groups of new ones, such as node_modules, go first."""
    group_sizes = Counter(_group_of(path) for path in sizes if path not in old)
    ranked = sorted(
        sizes, key=lambda path: (path not in old and group_sizes[_group_of(path)] > 1000, sizes[path], path)
    )
    kept: set[str] = set()
    room = MAX_CHANGE_BYTES
    for path in ranked:
        if sizes[path] <= room and len(kept) < MAX_CHANGED_FILES:
            kept.add(path)
            room -= sizes[path]
    return kept


def _group_of(path: str) -> tuple[str, bool]:
    """Return a file's top folder and whether it is Python, so that new code is not counted with generated data."""
    return path.partition("/")[0] if "/" in path else "", path.endswith(".py")
