"""The image store on disk. Its parts are named by keys: the SHA-256 of a name, a config or a layer's blob.

names/KEY          which image a name stands for; the file's time is the last use
unpacked/KEY/      image.json, rootfs/, and whatever a runtime derives from it
layers/KEY/        layer.json, entries.json, and the contents of its files under numbers
downloads/KEY      a blob, until it is extracted
work/KEY/          a layer or an image in the making, which a rename makes whole
trash/             what a rename took out of the store, until it is deleted
locks/, users/     see locks.py and leases.py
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
    """A file in names/: the key of the image that a reference stands for."""

    reference: str
    image: str


@dataclass(frozen=True)
class ImageRecord:
    """An image's image.json: the keys of its layers, and the settings from its config."""

    layers: list[str]
    environment: dict[str, str]
    workdir: str
    own_bytes: int = 0
    """What its rootfs takes beside the layers: folders, symbolic links and copies."""


@dataclass(frozen=True)
class LayerRecord:
    """A layer's layer.json: the digest of its uncompressed tar, and the disk that it takes."""

    diff_id: str
    disk_bytes: int


_Record = TypeVar("_Record", NameRecord, ImageRecord, LayerRecord)


class StoreLayout:
    """The folders of the image store, with readers for its records."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.names = root / "names"
        self.unpacked = root / "unpacked"
        self.layers = root / "layers"
        self.downloads = root / "downloads"
        self.work = root / "work"
        self.trash = root / "trash"
        self.locks = root / "locks"
        self.users = root / "users"

    def exists(self) -> bool:
        """Return whether the store has been created. Raises if it has another format."""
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
        """Move a part of the store to the trash, in one step."""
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
        nearest = next(filter(os.path.exists, (self.root, *self.root.parents)))
        return shutil.disk_usage(nearest).free


def name_key(reference: str) -> str:
    return hashlib.sha256(reference.encode()).hexdigest()


def write_record(path: Path, record: NameRecord | ImageRecord | LayerRecord) -> None:
    write_atomically(path, json.dumps(asdict(record)))


def _read(kind: type[_Record], path: Path) -> _Record | None:
    """Read a record. A damaged one counts as missing, so that the next pull replaces it."""
    try:
        return kind(**json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None
