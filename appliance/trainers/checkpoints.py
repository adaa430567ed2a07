"""Finding a run's checkpoint, and keeping it while the run goes on."""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.errors import UserError
from appliance.store.folder import RunFolder, step_of
from appliance.utils.files import read_text

_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    trainer: str
    iteration: int
    """Megatron's number for a Slime checkpoint. 0 if no step has trained."""


def chosen_step(folder: RunFolder, step: int | None, best: bool) -> int | None:
    """What `--step` and `--best` ask for. None is the newest."""
    if not best:
        return step
    if step is not None:
        raise UserError("--step and --best both choose a checkpoint.", "Give one of them.")
    if not (path := folder.best()):
        raise UserError(
            f"The run {folder.name} has no best checkpoint.",
            "Leave out --best. One is kept only when the run evaluates trained weights.",
        )
    return step_of(path)


def find_checkpoint(folder: RunFolder, step: int | None) -> Checkpoint:
    """That of `step`, or else the newest. The best one counts, though retention has removed its original."""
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
        found = json.loads(read_text(kept[step] / "checkpoint.json", "checkpoint's description", limit_mib=16))
        if found["format"] > _FORMAT or found.get("trainer", "embedded") not in ("embedded", "slime"):
            raise UserError(f"The checkpoint {kept[step]} comes from a newer release.", "Upgrade the appliance.")
        slime = found.get("trainer") == "slime"
        return Checkpoint(kept[step], step, "slime" if slime else "embedded", int(found["iteration"]) if slime else 0)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"The checkpoint {kept[step]} is damaged: {error!r}", "Choose another with --step.") from error


def hold_checkpoint(checkpoint: Checkpoint, place: Path) -> Checkpoint:
    """The same files under `place`, where a live run's retention does not reach them. Hard links take no space."""
    try:
        shutil.copytree(checkpoint.path, place, copy_function=os.link)
    except OSError:
        return checkpoint  # Some file systems have no hard links.
    return replace(checkpoint, path=place)
