"""Listing and pruning the store."""

import asyncio
import os
import stat
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.sandbox.images.layout import Layout
from appliance.sandbox.images.leases import claimed, gate
from appliance.sandbox.images.locks import held_if_free
from appliance.sandbox.images.reference import parse_reference
from appliance.utils.paths import home
from appliance.utils.progress import Progress
from appliance.utils.text import did_you_mean

_KEY_LENGTH = 64
_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class StoredImage:
    reference: str
    digest: str
    size_bytes: int
    """With all of its layers, shared or not, and its derived files."""
    last_used: float
    in_use: bool


@dataclass(frozen=True)
class Listing:
    images: list[StoredImage]
    total_bytes: int
    """With shared layers counted once, and with leftovers."""


@dataclass(frozen=True)
class Pruned:
    removed: list[str]
    in_use: list[str]
    """Chosen, but kept."""
    freed_bytes: int


async def list_images(progress: Progress) -> Listing:
    layout = Layout(home() / "images")
    if not layout.exists():
        return Listing([], 0)
    async with gate(layout, progress):
        survey = _Survey(layout)
        return Listing(list(survey.images.values()), sum(map(survey.size, survey.parts)))


async def prune(
    progress: Progress, references: Sequence[str] = (), unused_days: float | None = None, dry_run: bool = False
) -> Pruned:
    """Remove leftovers, and the images that meet every condition given. With no condition, no image goes."""
    layout = Layout(home() / "images")
    if not layout.exists():
        _chosen([], references, unused_days)
        return Pruned([], [], 0)
    async with gate(layout, progress):
        survey = _Survey(layout)
        chosen = _chosen(survey.images.values(), references, unused_days)
        removed = [image.reference for image in chosen if not image.in_use]
        needless = survey.needless(set(removed))
        freed = sum(map(survey.size, needless))
        if not dry_run:
            _discard(layout, needless)
    if not dry_run:
        await asyncio.to_thread(layout.empty_trash)
    return Pruned(removed, [image.reference for image in chosen if image.in_use], freed)


class _Survey:
    """The store as it stands while we hold the gate."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._claimed = claimed(layout)
        self._sizes: dict[Path, int] = {}
        # In this order, a prune that is killed leaves no image without its layers.
        folders = (layout.names, layout.unpacked, layout.layers, layout.downloads, layout.work, layout.trash)
        self.parts = [path for folder in folders for path in folder.iterdir()]
        found = {
            path.name: image for path in self.parts if path.parent == layout.names and (image := self._image(path))
        }
        self.images = dict(sorted(found.items(), key=lambda pair: pair[1].reference))

    def needless(self, removed: Collection[str]) -> list[Path]:
        """Every part that no process and no image needs, once the images with these references are gone."""
        needed = set(self._claimed)
        for key, image in self.images.items():
            if image.reference not in removed:
                needed |= {key, image.digest.removeprefix("sha256:")}
        for record in filter(None, map(self._layout.image, list(needed))):
            needed.update(record.layers)
        lasting = (self._layout.names, self._layout.unpacked, self._layout.layers)
        return [
            path
            for path in self.parts
            # A name that is being written is hidden, with its key after the dot.
            if path.name.lstrip(".")[:_KEY_LENGTH] not in (needed if path.parent in lasting else self._claimed)
        ]

    def size(self, path: Path) -> int:
        if path not in self._sizes:
            self._sizes[path] = self._measure(path)
        return self._sizes[path]

    def _measure(self, path: Path) -> int:
        if path.parent == self._layout.layers and (layer := self._layout.layer(path.name)):
            return layer.disk_bytes
        if path.parent == self._layout.unpacked and (image := self._layout.image(path.name)):
            return image.own_bytes + sum(_own_bytes(str(each)) for each in path.iterdir() if each.name != "rootfs")
        return _own_bytes(str(path))

    def _image(self, path: Path) -> StoredImage | None:
        layout = self._layout
        if path.name.startswith(".") or not (named := layout.name(path.name)):
            return None
        if not (record := layout.image(named.image)):
            return None
        size = self.size(layout.unpacked / named.image) + sum(self.size(layout.layers / k) for k in set(record.layers))
        in_use = path.name in self._claimed
        return StoredImage(named.reference, f"sha256:{named.image}", size, path.stat().st_mtime, in_use)


def _chosen(images: Collection[StoredImage], references: Sequence[str], unused_days: float | None) -> list[StoredImage]:
    named, stored = {str(parse_reference(each)) for each in references}, {image.reference for image in images}
    if unknown := min(named - stored, default=None):
        raise UserError(
            f"The store has no image {unknown}.{did_you_mean(unknown, stored)}", "`appliance images list` lists them."
        )
    if unused_days is None:
        return [image for image in images if image.reference in named]
    latest = time.time() - unused_days * _DAY_SECONDS if unused_days else float("inf")
    return [image for image in images if image.last_used <= latest and (not named or image.reference in named)]


def _discard(layout: Layout, parts: Iterable[Path]) -> None:
    for path in parts:
        layout.discard(path)
    for path in list(layout.locks.iterdir()):
        # Taking a lock that a dead process left removes its file.
        with held_if_free(path):
            pass


def _own_bytes(path: str) -> int:
    """What deleting `path` frees. A pull may be changing it meanwhile."""
    size, ahead = 0, [path]
    while ahead:
        with suppress(FileNotFoundError):
            status = os.lstat(place := ahead.pop())
            if is_folder := stat.S_ISDIR(status.st_mode):
                ahead += [f"{place}/{name}" for name in os.listdir(place)]
            size += status.st_blocks * 512 if is_folder or status.st_nlink == 1 else 0
    return size
