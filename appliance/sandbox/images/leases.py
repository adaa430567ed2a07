"""What live processes use, so that pruning leaves it alone.

A process lists keys in one file under users/, which it keeps locked until it ends. It claims a key before it looks
for it. Claiming and pruning exclude each other, so what a process finds after its claim stays.
"""

import fcntl
import os
import uuid
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from appliance.sandbox.images.layout import Layout
from appliance.sandbox.images.locks import held
from appliance.utils.progress import Progress


class _Claims:
    def __init__(self, layout: Layout) -> None:
        self.keys: set[str] = set()
        self.file = (layout.users / f"{os.getpid()}-{uuid.uuid4().hex}").open("a")
        fcntl.flock(self.file, fcntl.LOCK_EX)


_ours: dict[tuple[Path, int], _Claims] = {}


def gate(layout: Layout, progress: Progress) -> AbstractAsyncContextManager[int]:
    return held(layout.root / "gate", "another user of the image store", progress)


async def claim(layout: Layout, keys: Iterable[str], progress: Progress) -> None:
    owner, wanted = (layout.root, os.getpid()), set(keys)
    if owner in _ours and not os.fstat(_ours[owner].file.fileno()).st_nlink:
        # The store was deleted under us.
        _ours.pop(owner).file.close()
    if owner in _ours and wanted <= _ours[owner].keys:
        return
    layout.root.mkdir(parents=True, exist_ok=True)
    async with gate(layout, progress):
        layout.create()
        if owner not in _ours:
            _ours[owner] = _Claims(layout)
        claims = _ours[owner]
        claims.file.writelines(f"{key}\n" for key in wanted - claims.keys)
        claims.file.flush()
        claims.keys |= wanted


def claimed(layout: Layout) -> set[str]:
    """The keys that live processes use. It drops the lists of dead ones, so the caller holds the gate."""
    keys: set[str] = set()
    for path in layout.users.iterdir():
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                keys.update(file.read().split())
    return keys
