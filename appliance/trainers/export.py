"""From a checkpoint of either trainer to a model folder, which has its name only once it has been checked."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import this_machine
from appliance.recipe.loading import load_recipe
from appliance.store.base_model import base_model_folder, refuse_other_weights
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.warm_start import WarmStartFolder
from appliance.trainers.checkpoints import Checkpoint, find_checkpoint, hold_checkpoint
from appliance.trainers.embedded.environment import trainer_python, trainer_ready
from appliance.trainers.model.download import model_folder
from appliance.trainers.model.files import check_model, write_model
from appliance.trainers.slime.export import slime_tensors
from appliance.utils.commands import run_command
from appliance.utils.files import locked, new_folder
from appliance.utils.progress import Progress

_SECONDS = 4 * 3600


def default_folder(folder: RunFolder, step: int) -> Path:
    return folder.path / "exports" / f"step-{step:08d}"


def export_checkpoint(folder: RunFolder, step: int | None, out: Path, progress: Progress) -> None:
    """`step` None means the newest. `out` must be new or empty, unless it is RUN/model or the default folder."""
    out = out.resolve()
    with locked(folder.path / "export.lock", f"another export of {folder.name}", _SECONDS):
        checkpoint = find_checkpoint(folder, step)
        run_folder = RunFolder(folder.path.resolve())
        ours = out in (run_folder.path / "model", default_folder(run_folder, checkpoint.step))
        if not ours:
            refuse_taken(out)
        model, recipe = original_model(folder), load_recipe(str(folder.recipe))
        with _scratch(run_folder.path / ".exporting") as scratch, new_folder(out) as partial:
            checkpoint = hold_checkpoint(checkpoint, scratch / "checkpoint")
            if checkpoint.trainer == "slime":
                tensors = slime_tensors(checkpoint, recipe.slime, model, scratch, progress)
                size = sum(each.size for each in tensors.values())
                write_model(partial, model, tensors, _counting("Writing the model", size, progress))
                check_model(partial, model, _counting("Checking the model", size, progress))
            else:
                _export_embedded(checkpoint, model, partial, progress)
            if not ours:
                refuse_taken(out)


def original_model(folder: RunFolder) -> Path:
    """The folder of the model that the run builds on, once it is known to hold the same weights."""
    try:
        with Reader(folder) as reader:
            found = base_model_folder(reader)
    except UserError:
        # A damaged store must not cost the checkpoints beside it.
        recipe = load_recipe(str(folder.recipe))
        is_warm = recipe.warm_start.demonstrations
        found = WarmStartFolder(folder).model if is_warm else model_folder(recipe.model, lambda *_: None)
    if not any(found.glob("*.safetensors")):
        raise UserError(
            f"The model that the run {folder.name} began with is no longer at {found}.",
            "An export takes the tokenizer and the untrained tensors from it. Put it back, or make that path a link "
            f"to it. `appliance resume {folder.name} model.name=FOLDER` also tells the run where it is now.",
        )
    refuse_other_weights(folder, found)
    return found


def _export_embedded(checkpoint: Checkpoint, model: Path, out: Path, progress: Progress) -> None:
    # It runs on the CPU, so whichever PyTorch is there will do.
    python = trainer_python(bool(this_machine().gpus) and trainer_ready(cuda=True), progress)
    run_command(
        "The export",
        [python, "-P", "-m", "appliance.trainers.embedded.worker.export", model, checkpoint.path, out],
        seconds=_SECONDS,
        env=dict(os.environ) | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        report=lambda _line: progress("Writing the model"),
    )


def refuse_taken(out: Path) -> None:
    # An empty folder is replaced by ours, which cannot be done to a mount point, and would strand a shell in it.
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.is_mount() or out == Path.cwd()):
        raise UserError(f"{out} exists already.", "Give --out a new folder. Nothing of yours is overwritten.")
    parent = next(path for path in out.parents if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot create {out}.", "Give --out a place where you can write.")


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _counting(activity: str, total: int, progress: Progress) -> Callable[[int], None]:
    done = 0

    def add(size: int) -> None:
        nonlocal done
        done += size
        progress(activity, done, total)

    return add
