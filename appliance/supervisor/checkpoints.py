"""The supervisor's part in checkpoints: finding one that is whole, and linking or moving one."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from appliance.errors import InfraError
from appliance.store.folder import RunFolder
from appliance.trainers.model.tensors import tensors_in
from appliance.utils.files import new_folder


def set_aside_damaged(folder: RunFolder) -> Iterator[str]:
    """Says what it did. Our own saves are atomic, but a copy that was cut short or a failing disk is not."""
    found = folder.checkpoints()
    while found and (damage := _damage(newest := found.pop())):
        # To begin again from nothing is the user's decision, unless this one was never finished.
        others = [*found, *filter(None, [folder.best()])]
        if all(map(_damage, others)) and (newest / "checkpoint.json").exists():
            return
        aside = set_aside(newest, newest.with_name(f"damaged-{newest.name}"))
        yield f"The checkpoint {newest.name} is not whole, and was moved to {aside}. {damage}"


def newest_whole(folder: RunFolder) -> Path | None:
    return next((each for each in reversed(folder.checkpoints()) if not _damage(each)), None)


def size_of_next(folder: RunFolder) -> int:
    """As large as the last. Before the first there is nothing to go by."""
    return sum(
        file.stat().st_size for newest in folder.checkpoints()[-1:] for file in newest.rglob("*") if file.is_file()
    )


def is_whole(checkpoint: Path) -> bool:
    return not _damage(checkpoint)


def link_checkpoint(source: Path, target: Path) -> None:
    """Make `target` hold the files of `source`, as hard links where the file system has them."""
    with new_folder(target) as copy:
        shutil.copytree(source, copy, copy_function=_link_or_copy, dirs_exist_ok=True)


def set_aside(weights: Path, wanted: Path) -> Path:
    """Move a folder of weights to `wanted`, or to a numbered name if that is taken. Returns its new place."""
    numbered = (wanted.with_name(f"{wanted.name}.{number}") for number in itertools.count(2))
    place = next(each for each in itertools.chain([wanted], numbered) if not each.exists())
    place.parent.mkdir(exist_ok=True)
    shutil.move(weights, place)
    return place


def _damage(checkpoint: Path) -> str:
    try:
        description = json.loads((checkpoint / "checkpoint.json").read_bytes())
        if description["format"] != 1:
            return ""  # The trainer says that it comes from a newer release.
        if description.get("trainer") == "slime":
            wrong = [name for name, size in description["sizes"].items() if (checkpoint / name).stat().st_size != size]
            return f"{wrong[0]} has changed in size." if wrong else ""
        for name in ("weights", "optimizer"):
            (checkpoint / f"{name}.safetensors").stat()
        tensors_in(checkpoint)
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, InfraError) as error:
        return str(error)
    return ""


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
