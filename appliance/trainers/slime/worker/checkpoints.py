"""Saves and finds a Slime run's checkpoints.

Each checkpoint is a Megatron folder of its own, and gets its final name only once all of it is on disk. So Megatron
never rewrites the tracker file of a finished checkpoint, saves over one, or decides which to delete.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.trainers.manifest import (
    MANIFEST_FILE,
    Manifest,
    read_own_manifest,
    remove_old_checkpoints,
    write_manifest,
)
from appliance.utils.files import link_or_copy, new_folder
from appliance.utils.step_folders import step_folders, step_name

TRAINER = "slime"
TRACKER_FILE = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class SlimeCheckpoint:
    """What the manifest of a Slime checkpoint records."""

    step: int
    iteration: int
    """The step under which Megatron saved these weights. With 0 they are the original model's, and not stored."""
    probe: list[float]
    """The logprobs that the engines gave for the probe's text, with these weights."""
    layout: dict[str, int]
    """The keys of [slime] that decide how the optimizer's state is stored."""


def staging_folder(run: Path) -> Path:
    """The folder that Megatron is told to save into."""
    return run / "checkpoints" / ".megatron"


class CheckpointFolder:
    """A run's `checkpoints` folder, which keeps the newest `keep` checkpoints."""

    def __init__(self, run: Path, keep: int) -> None:
        self._folder = run / "checkpoints"
        self._keep = keep
        self._staging = staging_folder(run)

    def path(self, checkpoint: SlimeCheckpoint) -> Path:
        return self._folder / step_name(checkpoint.step)

    def newest(self) -> SlimeCheckpoint | None:
        folders = step_folders(self._folder)
        return self.read(folders[-1]) if folders else None

    @staticmethod
    def read(folder: Path) -> SlimeCheckpoint:
        """Read a checkpoint's manifest and check its files. Raises `UserError` if it is damaged."""
        try:
            manifest = read_own_manifest(folder, TRAINER)
            checkpoint = SlimeCheckpoint(
                step=manifest.step,
                iteration=int(manifest.details["iteration"]),
                probe=list(manifest.details["probe"]),
                layout=dict(manifest.details["layout"]),
            )
            if checkpoint.iteration and (damage := _megatron_damage(folder, checkpoint.iteration)):
                raise ValueError(damage)
            if resized := resized_file(folder, manifest):
                raise ValueError(f"{resized} has changed in size")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"The checkpoint {folder} does not load: {error}.", "Move it away to resume from the one before it."
            ) from error
        return checkpoint

    def save(self, checkpoint: SlimeCheckpoint, write_weights: Callable[[], None]) -> None:
        """Save a checkpoint, and remove old ones.

        `write_weights` has Megatron save into `staging_folder`. It is not called for weights that are stored already.
        """
        previous = self.newest()
        if not self.path(checkpoint).exists():
            with new_folder(self.path(checkpoint)) as folder:
                if previous and previous.iteration == checkpoint.iteration:
                    shutil.copytree(self.path(previous), folder, copy_function=link_or_copy, dirs_exist_ok=True)
                    (folder / MANIFEST_FILE).unlink()
                elif checkpoint.iteration:
                    self._save_weights(write_weights, checkpoint.iteration, folder)
                sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.glob("iter_*/*")}
                details = {
                    "iteration": checkpoint.iteration,
                    "probe": checkpoint.probe,
                    "layout": checkpoint.layout,
                    "sizes": sizes,
                }
                write_manifest(folder, Manifest(TRAINER, checkpoint.step, details))
        remove_old_checkpoints(self._folder, self._keep)

    def _save_weights(self, write_weights: Callable[[], None], iteration: int, folder: Path) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        write_weights()
        if damage := _megatron_damage(self._staging, iteration):
            raise InfraError(f"Megatron did not save step {iteration}: {damage}.", "Check the free disk space.")
        for path in list(self._staging.iterdir()):
            path.rename(folder / path.name)
        self._staging.rmdir()


def resized_file(folder: Path, manifest: Manifest) -> str:
    """The name of a file whose size is no longer what the manifest recorded, or nothing."""
    for name, size in manifest.details["sizes"].items():
        if (folder / name).stat().st_size != size:
            return str(name)
    return ""


def _megatron_damage(folder: Path, iteration: int) -> str:
    """What keeps Megatron from loading `iteration` from `folder`, or nothing."""
    for name in (TRACKER_FILE, f"iter_{iteration:07d}/.metadata", f"iter_{iteration:07d}/common.pt"):
        if not (folder / name).is_file():
            return f"{name} is missing"
    if (folder / TRACKER_FILE).read_text().strip() != str(iteration):
        return f"{TRACKER_FILE} names another step"
    return ""
