"""The subprocess that extracts one layer or flattens one image, and renames the result into the store.

It reads its job as one line of JSON, and says why it failed on standard output.
"""

import ctypes
import json
import os
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from appliance.errors import TaskError
from appliance.sandbox.images.extract import extract
from appliance.sandbox.images.flatten import flatten
from appliance.sandbox.images.layout import ImageRecord, StoreLayout, write_record

# The exit statuses for a bad image and for a failure of the disk.
UNUSABLE = 3
DISK_TROUBLE = 4


def main() -> None:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.umask(0o022)
    layout = StoreLayout(Path(job["root"]))
    work = layout.work / job["key"]
    try:
        _build(layout, work, job)
    except (TaskError, OSError) as error:
        shutil.rmtree(work, ignore_errors=True)
        print(error)
        sys.exit(UNUSABLE if isinstance(error, TaskError) else DISK_TROUBLE)


def _build(layout: StoreLayout, work: Path, job: dict[str, Any]) -> None:
    work.mkdir()
    # This also clears a set-group-ID bit, which every folder below would inherit.
    work.chmod(0o755)
    if job["image"]:
        record = ImageRecord(**job["image"])
        size = flatten([layout.layers / key for key in record.layers], work / "rootfs")
        write_record(work / "image.json", replace(record, own_bytes=size))
    else:
        extract(layout.downloads / work.name, work)
    final = (layout.unpacked if job["image"] else layout.layers) / work.name
    _flush_file_system(work)
    layout.discard(final)
    work.rename(final)


def _flush_file_system(folder: Path) -> None:
    """Sync the file system, so that a power cut cannot leave empty files in a folder that looks whole.

    An fsync of each file would take minutes.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
