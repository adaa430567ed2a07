"""Saving and restoring. A checkpoint has its final name only once all of it is on disk."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from appliance.errors import UserError
from appliance.trainers.embedded.worker.export import write_trained
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.manifest import Manifest, read_own_manifest, remove_old_checkpoints, write_manifest
from appliance.trainers.settings import EmbeddedSettings
from appliance.utils.files import new_folder
from appliance.utils.step_folders import step_folders, step_name

_TRAINER = "embedded"


def save(learner: Learner, settings: EmbeddedSettings, step: int) -> Path:
    final = Path(settings.folder) / "checkpoints" / step_name(step)
    # A step's weights never change, and writing them again would leave a moment without a checkpoint.
    if not final.exists():
        with new_folder(final) as folder:
            weights = {name: each.detach().contiguous() for name, each in learner.trainable.items()}
            save_file(weights, folder / "weights.safetensors")
            moments = {
                f"{name}/{kind}": value
                for name, parameter in learner.trainable.items()
                for kind, value in learner.optimizer.state.get(parameter, {}).items()
            }
            save_file(moments, folder / "optimizer.safetensors")
            write_manifest(folder, Manifest(_TRAINER, step, {}))
    remove_old_checkpoints(final.parent, settings.keep_checkpoints)
    return final


def restore(learner: Learner, settings: EmbeddedSettings) -> int:
    """Load the newest checkpoint and return its step, or 0 if there is none."""
    found = step_folders(Path(settings.folder) / "checkpoints")
    if not found:
        return 0
    folder = found[-1]
    try:
        manifest = read_own_manifest(folder, _TRAINER)
        weights, moments = (load_file(folder / f"{name}.safetensors") for name in ("weights", "optimizer"))
        state: dict[int, dict[str, torch.Tensor]] = {}
        indices = {name: index for index, name in enumerate(learner.trainable)}
        for key, value in moments.items():
            name, _, kind = key.rpartition("/")
            state.setdefault(indices[name], {})[kind] = value
        for name, parameter in learner.trainable.items():
            parameter.data.copy_(weights[name])
        # The learning rate is the recipe's, which may have been changed.
        learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": state})
        return manifest.step
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The checkpoint {folder} does not load: {error!r}", "Move it away to resume from the one before it."
        ) from error


def export(learner: Learner, settings: EmbeddedSettings) -> None:
    with new_folder(Path(settings.folder) / "model") as folder:
        write_trained(learner.model, learner.merged_weights(), Path(settings.model), folder)
