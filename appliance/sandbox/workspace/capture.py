"""Capturing an agent's work: the files that it changed, without the by-products of its commands."""

import asyncio
import posixpath
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass

from appliance.records import FileChange
from appliance.sandbox.client import MAX_CHANGE_BYTES, Sandbox
from appliance.sandbox.pipe import MAX_CHANGED_FILES
from appliance.sandbox.workspace.gitignore import ignored
from appliance.sandbox.workspace.references import Names

Open = Callable[[], AbstractAsyncContextManager[Sandbox]]
Paths = Callable[[], Awaitable[Collection[str]]]


@dataclass(frozen=True)
class Capture:
    changes: list[FileChange]
    left_out: Sequence[str] = ()
    """The changed files for which there was no room."""


async def capture(sandbox: Sandbox, untouched: Open, fix_paths: Paths | None = None) -> Capture:
    """`untouched` opens a sandbox as this one began. `fix_paths` gives the files of a known fix."""
    old, new = await sandbox.touched_paths()
    doubtful = {*old, *new}.difference(old if sandbox.tracked is None else sandbox.tracked)
    covered: set[str] = set()
    if sandbox.ignore_rules and doubtful:
        covered.update(await asyncio.to_thread(ignored, sandbox.ignore_rules, doubtful))
    if covered and (edited := sorted(path for path in (*old, *new) if posixpath.basename(path) == ".gitignore")):
        # The agent may stop ignoring a file. It cannot hide one.
        with suppress(OSError):
            rules = {each.path: each.data for each in await sandbox.contents([*set(edited) - covered])}
            covered &= await asyncio.to_thread(ignored, sandbox.ignore_rules | rules, covered)
    if covered and fix_paths:
        # Whatever the ignore rules say, a fix may need such files as the known one has.
        kinds = set(map(_kind, await fix_paths()))
        covered = {path for path in covered if _kind(path) not in kinds}
    paths = {*old, *new} - covered
    found = await _within_limits(sandbox, untouched, paths, set(old))
    # It may also need those that it names, and those that they name in turn.
    while covered and (named := await asyncio.to_thread(_named, covered, found.changes)):
        paths, covered = paths | named, covered - named
        found = await _within_limits(sandbox, untouched, paths, set(old))
    return found


def _kind(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1]


def _named(paths: set[str], changes: Sequence[FileChange]) -> set[str]:
    return set(filter(Names(each for each in changes if not each.path.endswith(".gitignore")).hold, paths))


async def _within_limits(sandbox: Sandbox, untouched: Open, paths: set[str], old: set[str]) -> Capture:
    with suppress(OSError):
        return Capture(await sandbox.contents(sorted(paths)))
    # A formatter or a chmod touches every file, and changes few.
    if touched := sorted(paths & old):
        now = await sandbox.digests(touched)
        async with untouched() as original:
            before = await original.digests(touched)
        paths = paths - {path for path in touched if now[path] == before[path]}
    kept = _fitting(await sandbox.sizes(sorted(paths)), old)
    return Capture(await sandbox.contents(sorted(kept)), sorted(paths - kept))


def _fitting(sizes: dict[str, int], old: set[str]) -> set[str]:
    """As many as there is room for. Large files and crowds of new ones, such as node_modules, are the first to go."""
    crowds = Counter(_crowd(path) for path in sizes if path not in old)
    ranked = sorted(sizes, key=lambda path: (path not in old and crowds[_crowd(path)] > 1000, sizes[path], path))
    kept: set[str] = set()
    room = MAX_CHANGE_BYTES
    for path in ranked:
        if sizes[path] <= room and len(kept) < MAX_CHANGED_FILES:
            kept.add(path)
            room -= sizes[path]
    return kept


def _crowd(path: str) -> tuple[str, bool]:
    """New code is not counted with the data that was generated beside it."""
    return path.partition("/")[0] if "/" in path else "", path.endswith(".py")
