"""Saving and restoring. A checkpoint has its final name only once all of it is on disk."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from appliance.errors import UserError
from appliance.trainers.embedded.worker.export import write_trained
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.settings import EmbeddedSettings
from appliance.utils.files import new_folder

FORMAT = 1


def save(learner: Learner, settings: EmbeddedSettings, step: int) -> Path:
    final = Path(settings.folder) / "checkpoints" / f"step-{step:08d}"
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
            (folder / "checkpoint.json").write_text(json.dumps({"format": FORMAT, "step": step}))
    for old in _checkpoints(settings)[: -settings.keep_checkpoints]:
        shutil.rmtree(old)
    return final


def restore(learner: Learner, settings: EmbeddedSettings) -> int:
    """Load the newest checkpoint and return its step, or 0 if there is none."""
    if not (found := _checkpoints(settings)):
        return 0
    folder = found[-1]
    try:
        description = json.loads((folder / "checkpoint.json").read_text())
        if description["format"] > FORMAT:
            raise UserError(f"The checkpoint {folder} comes from a newer release.", "Upgrade the appliance.")
        if description.get("trainer") == "slime":
            raise UserError(
                f"The checkpoint {folder} was written by Slime, and the embedded trainer cannot go on from it.",
                "Resume with train.trainer=slime, or start a new run on the model that `appliance export` writes.",
            )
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
        return int(description["step"])
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The checkpoint {folder} does not load: {error!r}", "Move it away to resume from the one before it."
        ) from error


def export(learner: Learner, settings: EmbeddedSettings) -> None:
    with new_folder(Path(settings.folder) / "model") as folder:
        write_trained(learner.model, learner.merged_weights(), Path(settings.model), folder)


def _checkpoints(settings: EmbeddedSettings) -> list[Path]:
    return sorted((Path(settings.folder) / "checkpoints").glob("step-" + "[0-9]" * 8))
