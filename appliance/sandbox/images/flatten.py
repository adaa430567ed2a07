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
from appliance.sandbox.images.extract import BLOCK_BYTES, Entry, Kind

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MOST_SYMLINKS = 40
_DEEPEST = 256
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
    def __init__(self) -> None:
        self.root = _Folder(0, 0)
        self._layer = 0

    def apply(self, entries: Sequence[Entry], files: str) -> None:
        self._layer += 1
        for kind, path, target, time in entries:
            parent, name = _split(path)
            if name.startswith(_WHITEOUT):
                self._white_out(parent, name)
            elif name:
                folder = self._folder(parent, time)
                assert folder
                source = f"{files}/{target}" if kind == Kind.FILE else target
                folder.children[name] = self._node(kind, source, time, folder.children.get(name))

    def _node(self, kind: str, target: str, time: int, old: _Folder | _Leaf | None) -> _Folder | _Leaf:
        if kind == Kind.FOLDER:
            return _Folder(time, self._layer, old.children if isinstance(old, _Folder) else {})
        if kind != Kind.HARD_LINK:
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

    def _folder(self, path: str, making_at: int | None = None) -> _Folder | None:
        """The folder at `path`, through symbolic links. Given a time, it makes the folders that are missing."""
        trail, ahead, followed = [self.root], path.split("/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name in ("", ".", ".."):
                if name == ".." and len(trail) > 1:
                    trail.pop()
                continue
            node = trail[-1].children.get(name)
            if isinstance(node, _Leaf) and node.kind == Kind.SYMLINK:
                if (followed := followed + 1) > _MOST_SYMLINKS:
                    raise TaskError(f"its path {path!r} leads through a loop of symbolic links")
                ahead += node.target.split("/")[::-1]
                trail = trail[:1] if node.target.startswith("/") else trail
                continue
            if not isinstance(node, _Folder):
                if making_at is None:
                    return None
                node = trail[-1].children[name] = _Folder(making_at, self._layer)
            if making_at is not None:
                node.layer = self._layer
            trail.append(node)
            if len(trail) > _DEEPEST:
                raise TaskError(f"its folders are nested more than {_DEEPEST} deep")
        return trail[-1]


def flatten(layers: Sequence[Path], rootfs: Path) -> int:
    """Returns about how many bytes the rootfs takes beside the layers."""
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
        place = f"{path}/{name}"
        if isinstance(node, _Folder):
            # Old builders leave aufs's own folders in a layer.
            size += 0 if name.startswith(_WHITEOUT) else _write(node, place)
        elif node.kind == Kind.FILE:
            size += _link_or_copy(node.target, place)
        elif node.kind == Kind.SYMLINK:
            os.symlink(node.target, place)
            os.utime(place, ns=(node.time, node.time), follow_symlinks=False)
    os.utime(path, ns=(folder.time, folder.time))
    return size


def _link_or_copy(source: str, place: str) -> int:
    try:
        os.link(source, place)
        return 0
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
    # Exclusive: where case is ignored, `place` could be a symbolic link that is spelled otherwise.
    with open(source, "rb") as content, open(place, "xb") as copy:
        shutil.copyfileobj(content, copy)
    shutil.copystat(source, place)
    return os.stat(place).st_blocks * 512
