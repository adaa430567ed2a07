"""Each checkpoint is a Megatron folder of its own, and has its final name only once all of it is on disk.

So Megatron never rewrites the tracker of a finished checkpoint, saves over one, or decides which to delete.
"""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.utils.files import new_folder

FORMAT = 1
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
        return self._folder / f"step-{checkpoint.step:08d}"

    def newest(self) -> SlimeCheckpoint | None:
        return self.read(found[-1]) if (found := self._all()) else None

    @staticmethod
    def read(folder: Path) -> SlimeCheckpoint:
        try:
            values = json.loads((folder / "checkpoint.json").read_text())
            if values["format"] > FORMAT:
                raise UserError(f"The checkpoint {folder} comes from a newer release.", "Upgrade the appliance.")
            if values.get("trainer") != "slime":
                raise UserError(f"The checkpoint {folder} is not Slime's.", 'Set train.trainer = "embedded".')
            step, iteration = int(values["step"]), int(values["iteration"])
            checkpoint = SlimeCheckpoint(step, iteration, list(values["probe"]), dict(values["layout"]))
            if checkpoint.iteration and (lack := _lack(folder, checkpoint.iteration)):
                raise ValueError(lack)
            if damaged := [name for name, size in values["sizes"].items() if (folder / name).stat().st_size != size]:
                raise ValueError(f"{damaged[0]} has changed in size")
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
                    shutil.copytree(self.path(last), folder, copy_function=_link, dirs_exist_ok=True)
                    (folder / "checkpoint.json").unlink()
                elif checkpoint.iteration:
                    self._take(write, checkpoint.iteration, folder)
                sizes = {str(each.relative_to(folder)): each.stat().st_size for each in folder.glob("iter_*/*")}
                description = {"format": FORMAT, "trainer": "slime"} | asdict(checkpoint) | {"sizes": sizes}
                (folder / "checkpoint.json").write_text(json.dumps(description))
        for old in self._all()[: -self._keep]:
            # Without its name first, so that half a checkpoint is never found.
            old.rename(old.with_name(f".old-{old.name}"))
        for old in self._folder.glob(".old-*"):
            shutil.rmtree(old)

    def _take(self, write: Callable[[], None], iteration: int, folder: Path) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        write()
        if lack := _lack(self._staging, iteration):
            raise InfraError(f"Megatron did not save step {iteration}: {lack}.", "Check the free disk space.")
        for each in list(self._staging.iterdir()):
            each.rename(folder / each.name)
        self._staging.rmdir()

    def _all(self) -> list[Path]:
        return sorted(self._folder.glob("step-" + "[0-9]" * 8))


def _lack(folder: Path, iteration: int) -> str:
    for name in (_TRACKER, f"iter_{iteration:07d}/.metadata", f"iter_{iteration:07d}/common.pt"):
        if not (folder / name).is_file():
            return f"{name} is missing"
    return "" if (folder / _TRACKER).read_text().strip() == str(iteration) else f"{_TRACKER} names another step"


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
