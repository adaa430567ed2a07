"""A run's checkpoints, whichever trainer wrote them: finding one, checking that it is whole, and moving it."""

import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.store.folder import RunFolder
from appliance.trainers.base import Checkpoint
from appliance.trainers.manifest import MANIFEST_FILE, NewerCheckpoint, read_manifest
from appliance.trainers.registry import BACKENDS, backend_named
from appliance.utils.files import link_or_copy, new_folder
from appliance.utils.step_folders import step_of


def chosen_step(folder: RunFolder, step: int | None, best: bool) -> int | None:
    """Return the step that `--step` or `--best` asks for. None stands for the newest."""
    if not best:
        return step
    if step is not None:
        raise UserError("--step and --best both choose a checkpoint.", "Give one of them.")
    path = folder.best()
    if not path:
        raise UserError(
            f"The run {folder.name} has no best checkpoint.",
            "Leave out --best. One is kept only when the run evaluates trained weights.",
        )
    return step_of(path)


def find_checkpoint(folder: RunFolder, step: int | None) -> Checkpoint:
    """Return the checkpoint of `step`, or else the newest. The copy in `best/` counts, even without its original."""
    kept = folder.kept_checkpoints()
    if not kept:
        raise UserError(
            f"The run {folder.name} has no checkpoint yet.",
            "One is saved every train.save_every steps, and when the run stops.",
        )
    step = max(kept) if step is None else step
    if step not in kept:
        raise UserError(
            f"The run {folder.name} has no checkpoint of step {step}.",
            f"Choose one of {', '.join(map(str, kept))}. train.keep_checkpoints sets how many are kept.",
        )
    try:
        return _read_checkpoint(kept[step])
    except (OSError, ValueError) as error:
        raise UserError(f"The checkpoint {kept[step]} is damaged: {error}", "Choose another with --step.") from error


def hold_checkpoint(checkpoint: Checkpoint, target: Path) -> Checkpoint:
    """Return the checkpoint as hard links under `target`, which a live run does not remove and which take no space."""
    try:
        shutil.copytree(checkpoint.path, target, copy_function=os.link)
    except OSError:
        return checkpoint  # Some file systems have no hard links.
    return replace(checkpoint, path=target)


def set_aside_damaged(folder: RunFolder) -> Iterator[str]:
    """Move away the newest checkpoints while they are damaged, and yield a note for each.

    Our own saves are atomic, but a copy that was cut short or a failing disk is not.
    """
    checkpoints = folder.checkpoints()
    while checkpoints:
        newest = checkpoints.pop()
        damage = _damage(newest)
        if not damage:
            return
        others = list(checkpoints)
        if best := folder.best():
            others.append(best)
        # To begin again from nothing is the user's decision, unless this one was never finished.
        if all(map(_damage, others)) and (newest / MANIFEST_FILE).exists():
            return
        new_path = set_aside(newest, newest.with_name(f"damaged-{newest.name}"))
        yield f"The checkpoint {newest.name} is not whole, and was moved to {new_path}. {damage}"


def next_checkpoint_bytes(folder: RunFolder) -> int:
    """Return the bytes that the next checkpoint will take: as many as the last, or 0 before the first."""
    checkpoints = folder.checkpoints()
    if not checkpoints:
        return 0
    return sum(file.stat().st_size for file in checkpoints[-1].rglob("*") if file.is_file())


def is_whole(checkpoint: Path) -> bool:
    return not _damage(checkpoint)


def link_checkpoint(source: Path, target: Path) -> None:
    """Make `target` hold the files of `source`, as hard links where the file system has them."""
    with new_folder(target) as copy:
        shutil.copytree(source, copy, copy_function=link_or_copy, dirs_exist_ok=True)


def set_aside(weights: Path, wanted: Path) -> Path:
    """Move a folder of weights to `wanted`, or to a numbered name if that is taken. Returns its new path."""
    numbered = (wanted.with_name(f"{wanted.name}.{number}") for number in itertools.count(2))
    target = next(path for path in itertools.chain([wanted], numbered) if not path.exists())
    target.parent.mkdir(exist_ok=True)
    shutil.move(weights, target)
    return target


def _read_checkpoint(path: Path) -> Checkpoint:
    manifest = read_manifest(path)
    if manifest.trainer not in BACKENDS:
        raise NewerCheckpoint(path)
    return Checkpoint(path, step_of(path), manifest)


def _damage(path: Path) -> str:
    """What is wrong with a checkpoint, or nothing."""
    try:
        checkpoint = _read_checkpoint(path)
        return backend_named(checkpoint.manifest.trainer).checkpoint_damage(checkpoint)
    except NewerCheckpoint:
        # It may be whole. The trainer will refuse it, and say why.
        return ""
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, InfraError) as error:
        return str(error)
