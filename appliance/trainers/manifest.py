"""The one reader and writer of `checkpoint.json`. It needs only the standard library, so every worker can load it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from appliance.errors import UserError
from appliance.utils.step_folders import step_folders

FORMAT = 1
MANIFEST_FILE = "checkpoint.json"
DEFAULT_TRAINER = "embedded"
"""The trainer of a checkpoint, or of a planned recipe, that names none."""


class NewerCheckpoint(UserError):
    """A checkpoint that a later release has written."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"The checkpoint {folder} comes from a newer release.", "Upgrade the appliance.")


@dataclass(frozen=True)
class Manifest:
    """What `checkpoint.json` says. `details` are its other fields, which only the checkpoint's trainer understands."""

    trainer: str
    step: int
    details: dict[str, Any]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format": FORMAT, "trainer": manifest.trainer, "step": manifest.step, **manifest.details}
    (folder / MANIFEST_FILE).write_text(json.dumps(fields))


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest. Raises `OSError` if the file cannot be read, and `ValueError` if it is damaged."""
    fields = json.loads((folder / MANIFEST_FILE).read_bytes())
    try:
        if fields.pop("format") > FORMAT:
            raise NewerCheckpoint(folder)
        trainer = str(fields.pop("trainer", DEFAULT_TRAINER))
        return Manifest(trainer, int(fields.pop("step")), fields)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{MANIFEST_FILE} is damaged: {error!r}") from error


def read_own_manifest(folder: Path, trainer: str) -> Manifest:
    """Read the manifest of a checkpoint that `trainer` is to resume from, and refuse that of another trainer."""
    manifest = read_manifest(folder)
    if manifest.trainer != trainer:
        raise UserError(
            f"The checkpoint {folder} was written by the trainer {manifest.trainer}, and {trainer} cannot read it.",
            f"Resume with train.trainer={manifest.trainer}, or start a new run on what `appliance export` writes.",
        )
    return manifest


def remove_old_checkpoints(parent: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints."""
    for old in step_folders(parent)[:-keep]:
        # It loses its name first, so that half a checkpoint is never found.
        old.rename(old.with_name(f".old-{old.name}"))
    for old in parent.glob(".old-*"):
        shutil.rmtree(old)
