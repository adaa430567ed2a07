"""The store on disk. Everything in it is named by a key: the SHA-256 of a name, a config or a layer's blob.

names/KEY          which image a name stands for; the file's time is the last use
unpacked/KEY/      image.json, rootfs/, and whatever a runtime derives from it
layers/KEY/        layer.json, entries.json, and the contents of its files under numbers
downloads/KEY      a blob, until it is extracted
work/KEY/          a layer or an image in the making, which a rename makes whole
trash/             what a rename took out of the store, until it is deleted
locks/, users/     see _locks.py and _claims.py
"""

import hashlib
import json
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from appliance.errors import InfraError
from appliance.utils.files import write_atomically
from appliance.utils.text import one_line

FORMAT = "1"


@dataclass(frozen=True)
class NameRecord:
    reference: str
    image: str


@dataclass(frozen=True)
class ImageRecord:
    layers: list[str]
    environment: dict[str, str]
    workdir: str
    own_bytes: int = 0
    """What its rootfs takes beside the layers: folders, symbolic links and copies."""


@dataclass(frozen=True)
class LayerRecord:
    diff_id: str
    disk_bytes: int


_Record = TypeVar("_Record", NameRecord, ImageRecord, LayerRecord)


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.names, self.unpacked, self.layers = root / "names", root / "unpacked", root / "layers"
        self.downloads, self.work, self.trash = root / "downloads", root / "work", root / "trash"
        self.locks, self.users = root / "locks", root / "users"

    def exists(self) -> bool:
        try:
            found = (self.root / "format").read_text(errors="replace").strip()
        except FileNotFoundError:
            return False
        if found != FORMAT:
            raise InfraError(
                f"The image store {self.root} has format {one_line(found, 20)!r}, and this version reads {FORMAT}.",
                "Use the version of the appliance that wrote it, or delete the folder.",
            )
        return True

    def create(self) -> None:
        fresh = not self.exists()
        private = (self.names, self.layers, self.downloads, self.work, self.trash, self.locks, self.users)
        for folder in (self.unpacked, *private):
            folder.mkdir(parents=True, exist_ok=True)
        if fresh:
            # Whatever the umask: the proot runtime reads a rootfs as another user.
            self.root.chmod(0o755)
            self.unpacked.chmod(0o755)
            write_atomically(self.root / "format", f"{FORMAT}\n")

    def name(self, key: str) -> NameRecord | None:
        return _read(NameRecord, self.names / key)

    def image(self, key: str) -> ImageRecord | None:
        folder = self.unpacked / key
        return _read(ImageRecord, folder / "image.json") if (folder / "rootfs").is_dir() else None

    def layer(self, key: str) -> LayerRecord | None:
        return _read(LayerRecord, self.layers / key / "layer.json")

    def discard(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            path.rename(self.trash / uuid.uuid4().hex)

    def empty_trash(self) -> None:
        for path in self.trash.iterdir():
            if path.is_dir() and not path.is_symlink():
                # Another process may be deleting the same folder.
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(filter(os.path.exists, (self.root, *self.root.parents)))).free


def name_key(reference: str) -> str:
    return hashlib.sha256(reference.encode()).hexdigest()


def write_record(path: Path, record: NameRecord | ImageRecord | LayerRecord) -> None:
    write_atomically(path, json.dumps(asdict(record)))


def _read(kind: type[_Record], path: Path) -> _Record | None:
    """A damaged record counts as a missing one, so that the next pull replaces it."""
    try:
        return kind(**json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None
