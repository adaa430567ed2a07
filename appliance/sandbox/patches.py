"""Converting between patch text and file contents. Git does most of the work, on copies, outside any repository."""

import asyncio
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from appliance.git import git
from appliance.records import EXECUTABLE, REGULAR, SYMLINK, FileChange
from appliance.sandbox.client import Sandbox, inside
from appliance.sandbox.small_patches import small_difference
from appliance.text import one_line


class PatchError(Exception):
    """The text is not a patch, or does not fit the files."""


async def changes_of(sandbox: Sandbox, patch: bytes, reverse: bool = False) -> list[FileChange]:
    """What `patch` would make of the sandbox's files."""
    if not patch.strip():
        return []
    originals = await sandbox._contents(await asyncio.to_thread(touched_paths, patch))
    try:
        return await asyncio.to_thread(applied, patch, originals, reverse)
    except PatchError:
        # An editor may have changed the line endings of the patch itself.
        if b"\r\n" not in patch:
            raise
    return await changes_of(sandbox, patch.replace(b"\r\n", b"\n"), reverse)


def touched_paths(patch: bytes) -> list[str]:
    paths: set[str] = set()
    with _scratch() as folder:
        # A rename lists its new name going forwards, and its old name going backwards.
        for direction in ([], ["--reverse"]):
            listed = _git(folder, "apply", "--numstat", "-z", *direction, stdin=_ended(patch))
            paths |= {os.fsdecode(line.split(b"\t", 2)[2]) for line in listed.split(b"\0") if line}
    try:
        return sorted(map(inside, paths))
    except OSError as error:
        raise PatchError(str(error)) from None


def applied(patch: bytes, originals: Sequence[FileChange], reverse: bool = False) -> list[FileChange]:
    """What `patch` makes of `originals`, which must hold each of its `touched_paths`."""
    with _scratch() as folder:
        lay_out(folder, originals)
        _git(folder, "apply", "--whitespace=nowarn", *["--reverse"] * reverse, stdin=_ended(patch))
        return [found_in(folder, original.path) for original in originals]


def difference(before: Iterable[FileChange], after: Iterable[FileChange]) -> str:
    before, after = list(before), list(after)
    if (patch := small_difference(before, after)) is not None:
        return patch
    with _scratch() as folder:
        lay_out(folder / "a", before)
        lay_out(folder / "b", after)
        done = git(folder, "diff", "--no-index", "--no-prefix", "--no-renames", "--binary", "a", "b")
    return done.stdout.decode(errors="replace")


def _ended(patch: bytes) -> bytes:
    return patch if patch.endswith(b"\n") else patch + b"\n"


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="appliance-patch-") as folder:
        yield Path(folder).resolve()


def _git(folder: Path, *arguments: str, stdin: bytes) -> bytes:
    done = git(folder, *arguments, stdin=stdin, GIT_CEILING_DIRECTORIES=str(folder.parent))
    if done.returncode:
        raise PatchError(one_line(done.stderr.decode(errors="replace"), 1000))
    return done.stdout


def lay_out(folder: Path, files: Iterable[FileChange]) -> None:
    folder.mkdir(exist_ok=True)
    for file in files:
        if not file.mode:
            continue
        path = folder / inside(file.path)
        if path.parent.resolve() != path.parent or os.path.lexists(path):
            raise PatchError(f"{one_line(file.path)} lies behind a symbolic link.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.mode == SYMLINK:
            path.symlink_to(os.fsdecode(file.data))
        else:
            path.write_bytes(file.data)
            path.chmod(0o755 if file.mode == EXECUTABLE else 0o644)


def found_in(folder: Path, name: str) -> FileChange:
    path = folder / name
    if path.parent.resolve() != path.parent:
        return FileChange(name)
    if path.is_symlink():
        return FileChange(name, SYMLINK, os.fsencode(os.readlink(path)))
    if not path.is_file():
        return FileChange(name)
    return FileChange(name, EXECUTABLE if path.stat().st_mode & 0o100 else REGULAR, path.read_bytes())
