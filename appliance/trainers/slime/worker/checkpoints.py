"""Each checkpoint is a Megatron folder of its own, and has its final name only once all of it is on disk.

So Megatron never rewrites the tracker of a finished checkpoint, saves over one, or decides which to delete.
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
_TRACKER = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class SlimeCheckpoint:
    step: int
    iteration: int
    """The step under which Megatron saved these weights. With 0 they are the original model's, and not stored."""
    probe: list[float]
    """What the engines answered to the probe, with these weights."""
    layout: dict[str, int]
    """The keys of [slime] that decide how the optimizer's state is stored."""


def staging(run: Path) -> Path:
    """Where Megatron is told to save."""
    return run / "checkpoints" / ".megatron"


class CheckpointFolder:
    def __init__(self, run: Path, keep: int) -> None:
        self._folder = run / "checkpoints"
        self._keep = keep
        self._staging = staging(run)

    def path(self, checkpoint: SlimeCheckpoint) -> Path:
        return self._folder / step_name(checkpoint.step)

    def newest(self) -> SlimeCheckpoint | None:
        return self.read(found[-1]) if (found := step_folders(self._folder)) else None

    @staticmethod
    def read(folder: Path) -> SlimeCheckpoint:
        try:
            manifest = read_own_manifest(folder, TRAINER)
            checkpoint = SlimeCheckpoint(
                step=manifest.step,
                iteration=int(manifest.details["iteration"]),
                probe=list(manifest.details["probe"]),
                layout=dict(manifest.details["layout"]),
            )
            if checkpoint.iteration and (lack := _lack(folder, checkpoint.iteration)):
                raise ValueError(lack)
            if resized := resized_file(folder, manifest):
                raise ValueError(f"{resized} has changed in size")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"The checkpoint {folder} does not load: {error}.", "Move it away to resume from the one before it."
            ) from error
        return checkpoint

    def save(self, checkpoint: SlimeCheckpoint, write: Callable[[], None]) -> None:
        """`write` has Megatron save into `staging`. It is not called for weights that are stored already."""
        last = self.newest()
        if not self.path(checkpoint).exists():
            with new_folder(self.path(checkpoint)) as folder:
                if last and last.iteration == checkpoint.iteration:
                    shutil.copytree(self.path(last), folder, copy_function=link_or_copy, dirs_exist_ok=True)
                    (folder / MANIFEST_FILE).unlink()
                elif checkpoint.iteration:
                    self._take(write, checkpoint.iteration, folder)
                sizes = {str(each.relative_to(folder)): each.stat().st_size for each in folder.glob("iter_*/*")}
                details = {
                    "iteration": checkpoint.iteration,
                    "probe": checkpoint.probe,
                    "layout": checkpoint.layout,
                    "sizes": sizes,
                }
                write_manifest(folder, Manifest(TRAINER, checkpoint.step, details))
        remove_old_checkpoints(self._folder, self._keep)

    def _take(self, write: Callable[[], None], iteration: int, folder: Path) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        write()
        if lack := _lack(self._staging, iteration):
            raise InfraError(f"Megatron did not save step {iteration}: {lack}.", "Check the free disk space.")
        for each in list(self._staging.iterdir()):
            each.rename(folder / each.name)
        self._staging.rmdir()


def resized_file(folder: Path, manifest: Manifest) -> str:
    """The name of a file whose size is no longer what the manifest recorded, or nothing."""
    for name, size in manifest.details["sizes"].items():
        if (folder / name).stat().st_size != size:
            return str(name)
    return ""


def _lack(folder: Path, iteration: int) -> str:
    for name in (_TRACKER, f"iter_{iteration:07d}/.metadata", f"iter_{iteration:07d}/common.pt"):
        if not (folder / name).is_file():
            return f"{name} is missing"
    return "" if (folder / _TRACKER).read_text().strip() == str(iteration) else f"{_TRACKER} names another step"
