"""Which folders a container needs, so that the given paths mean there what they mean here."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from appliance.sandbox.runtime import Mount

_LONGEST_CHAIN = 8


def mounts(readable: Sequence[Path], writable: Sequence[Path]) -> list[Mount]:
    """Outer ones come first."""
    wanted = [(_plain(path), _plain(path), True) for path in writable]
    for path in map(_plain, readable):
        # A hub snapshot is links into ../../blobs, also before it is filled.
        folder = path.parent.parent if path.parent.name == "snapshots" else path
        wanted += [(folder, folder, False), *((source, place, False) for source, place in _linked(path))]
    chosen: list[Mount] = []
    for source, place, writes in sorted(wanted, key=lambda each: (len(each[1].parts), not each[2])):
        if not any(place.is_relative_to(outer.target) and outer.writable >= writes for outer in chosen):
            chosen.append(Mount(source, str(place), writable=writes))
    return chosen


def _linked(folder: Path) -> Iterator[tuple[Path, Path]]:
    """The real file behind each link in `folder`, with each place that the link leads through."""
    for link in sorted(folder.glob("*")):
        place = link
        for _ in range(_LONGEST_CHAIN):
            if not (place.is_symlink() and link.exists()):
                break
            place = _plain(place.parent / place.readlink())
            yield link.resolve(), place


def _plain(path: Path) -> Path:
    return Path(os.path.abspath(path))
