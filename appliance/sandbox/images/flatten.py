"""Makes a rootfs of extracted layers, with a hard link for each file.

The layers are merged in memory, where `..` and symbolic links stop at the image's root. The result is then written
into folders that we have just made, so nothing on disk is ever followed.
"""

import errno
import json
import os
import posixpath
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from appliance.errors import TaskError
from appliance.sandbox.images.extract import BLOCK_BYTES, EntryKind, LayerEntry

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MAX_SYMLINKS = 40
_MAX_DEPTH = 256
# Too many links to one file, or a file system that has no hard links.
_CANNOT_LINK = (errno.EMLINK, errno.EPERM, errno.EXDEV, errno.ENOTSUP, errno.ENOSYS)


@dataclass(slots=True)
class _Leaf:
    kind: str
    target: str
    time: int
    layer: int


@dataclass(slots=True)
class _Folder:
    time: int
    layer: int
    """The last layer that put something at or under it. A whiteout hides only what earlier layers put."""
    children: dict[str, "_Folder | _Leaf"] = field(default_factory=dict)


class _Tree:
    """An image's files in memory, to which the layers are applied in order."""

    def __init__(self) -> None:
        self.root = _Folder(0, 0)
        self._layer = 0

    def apply(self, entries: Sequence[LayerEntry], files: str) -> None:
        self._layer += 1
        for kind, path, target, time in entries:
            parent, name = _split(path)
            if name.startswith(_WHITEOUT):
                self._white_out(parent, name)
            elif name:
                folder = self._folder(parent, time)
                assert folder
                source = f"{files}/{target}" if kind == EntryKind.FILE else target
                folder.children[name] = self._node(kind, source, time, folder.children.get(name))

    def _node(self, kind: str, target: str, time: int, old: _Folder | _Leaf | None) -> _Folder | _Leaf:
        if kind == EntryKind.FOLDER:
            return _Folder(time, self._layer, old.children if isinstance(old, _Folder) else {})
        if kind != EntryKind.HARD_LINK:
            return _Leaf(kind, target, time, self._layer)
        parent, name = _split(target)
        folder = self._folder(parent)
        original = folder.children.get(name) if folder else None
        if not isinstance(original, _Leaf):
            raise TaskError(f"it has a hard link to {target!r}, which is not a file in it")
        return replace(original, layer=self._layer)

    def _white_out(self, parent: str, marker: str) -> None:
        if folder := self._folder(parent):
            self._hide(folder, list(folder.children) if marker == _OPAQUE else [marker.removeprefix(_WHITEOUT)])

    def _hide(self, folder: _Folder, names: list[str]) -> None:
        for name in names:
            node = folder.children.get(name)
            if node and node.layer < self._layer:
                del folder.children[name]
            elif isinstance(node, _Folder):
                self._hide(node, list(node.children))

    def _folder(self, path: str, create_time: int | None = None) -> _Folder | None:
        """Find the folder at `path`, through symbolic links. Given `create_time`, create the missing folders."""
        trail = [self.root]
        remaining = path.split("/")[::-1]
        followed = 0
        while remaining:
            name = remaining.pop()
            if name in ("", ".", ".."):
                if name == ".." and len(trail) > 1:
                    trail.pop()
                continue
            node = trail[-1].children.get(name)
            if isinstance(node, _Leaf) and node.kind == EntryKind.SYMLINK:
                followed += 1
                if followed > _MAX_SYMLINKS:
                    raise TaskError(f"its path {path!r} leads through a loop of symbolic links")
                remaining += node.target.split("/")[::-1]
                if node.target.startswith("/"):
                    trail = trail[:1]
                continue
            if not isinstance(node, _Folder):
                if create_time is None:
                    return None
                node = trail[-1].children[name] = _Folder(create_time, self._layer)
            if create_time is not None:
                node.layer = self._layer
            trail.append(node)
            if len(trail) > _MAX_DEPTH:
                raise TaskError(f"its folders are nested more than {_MAX_DEPTH} deep")
        return trail[-1]


def flatten(layers: Sequence[Path], rootfs: Path) -> int:
    """Merge the layers into the new folder `rootfs`, and return about how many bytes it takes beside them."""
    tree = _Tree()
    for layer in layers:
        tree.apply(json.loads((layer / "entries.json").read_bytes()), f"{layer}/files")
    try:
        return _write(tree.root, str(rootfs))
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise TaskError("it has a file name that is too long for this file system") from error
        raise


def _split(path: str) -> tuple[str, str]:
    parent, _, name = posixpath.normpath(f"/{path}").rpartition("/")
    return parent, name


def _write(folder: _Folder, path: str) -> int:
    os.mkdir(path, 0o755)
    size = BLOCK_BYTES
    for name, node in folder.children.items():
        target_path = f"{path}/{name}"
        if isinstance(node, _Folder):
            # Old builders leave aufs's own folders in a layer.
            if not name.startswith(_WHITEOUT):
                size += _write(node, target_path)
        elif node.kind == EntryKind.FILE:
            size += _link_or_copy(node.target, target_path)
        elif node.kind == EntryKind.SYMLINK:
            os.symlink(node.target, target_path)
            os.utime(target_path, ns=(node.time, node.time), follow_symlinks=False)
    os.utime(path, ns=(folder.time, folder.time))
    return size


def _link_or_copy(source: str, target_path: str) -> int:
    """Hard-link a file, or else copy it, and return the bytes of disk that this took."""
    try:
        os.link(source, target_path)
        return 0
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
    # Exclusive: where case is ignored, `target_path` could be a symbolic link that is spelled otherwise.
    with open(source, "rb") as content, open(target_path, "xb") as copy:
        shutil.copyfileobj(content, copy)
    shutil.copystat(source, target_path)
    return os.stat(target_path).st_blocks * 512
