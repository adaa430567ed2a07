"""Writing the trained weights as a Hugging Face model, with LoRA merged in.

`python -m appliance.trainers.embedded.worker.export MODEL CHECKPOINT FOLDER` does so for a checkpoint.
"""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from appliance.errors import ApplianceError, InfraError
from appliance.trainers.embedded.worker.learner import Learner, layer_number
from appliance.trainers.model.files import check_finite, check_model, copy_other_files, write_model
from appliance.trainers.model.tensors import StoredTensor, tensors_in
from appliance.trainers.settings import EmbeddedSettings


def write_trained(model: Any, weights: Mapping[str, Tensor], original: Path, folder: Path) -> None:
    """In float32, as trained. What the trainer never loaded, such as a vision tower, comes from `original`."""
    plain = folder / "plain"
    model.save_pretrained(plain, state_dict=weights)
    old = tensors_in(original)
    if trained := _under_original_names(tensors_in(plain), old, model):
        write_model(folder, original, old | trained)
        check_model(folder, original)
    else:
        print("The original's tensor names are not known, so the export has those of transformers.", file=sys.stderr)
        for path in plain.iterdir():
            path.rename(folder / path.name)
        copy_other_files(original, folder)
        check_finite(tensors_in(folder))
    shutil.rmtree(plain)


def _under_original_names(
    trained: Mapping[str, StoredTensor], original: Mapping[str, StoredTensor], model: Any
) -> dict[str, StoredTensor] | None:
    """None unless every trained tensor finds a place. A tied one fills each place that the original has for it."""
    aliases: dict[int, list[str]] = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        aliases.setdefault(id(parameter), []).append(name)
    prefix = f"{model.base_model_prefix}."
    placed: dict[str, StoredTensor] = {}
    for name, each in trained.items():
        spellings = [
            spelling
            for alias in (aliases[id(parameters[name])] if name in parameters else [name])
            for spelling in (alias, alias.removeprefix(prefix), alias.replace(prefix, f"{prefix}language_model.", 1))
        ]
        if not (places := [place for place in spellings if place in original and original[place].shape == each.shape]):
            return None
        placed |= dict.fromkeys(places, each)
    return placed


def _restored(model: Path, checkpoint: Path) -> Learner:
    try:
        weights = load_file(checkpoint / "weights.safetensors")
    except (OSError, SafetensorError) as error:
        raise InfraError(f"The checkpoint does not load: {error}.", "Choose another with --step.") from error
    rank = next((len(each) for name, each in weights.items() if ".lora_A." in name), 0)
    layers = len(set(map(layer_number, weights)))
    learner = Learner(EmbeddedSettings(model=str(model), folder="", sockets="", lora_rank=rank, lora_layers=layers))
    shapes = [{name: each.shape for name, each in tensors.items()} for tensors in (weights, learner.trainable)]
    if shapes[0] != shapes[1]:
        raise InfraError(f"The checkpoint does not fit the model in {model}.", "Put the run's own model back there.")
    for name, parameter in learner.trainable.items():
        parameter.data = weights[name]
    return learner


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    _model, _checkpoint, _folder = map(Path, sys.argv[1:])
    try:
        _learner = _restored(_model, _checkpoint)
        write_trained(_learner.model, _learner.merged_weights(), _model, _folder)
    except (ApplianceError, OSError) as error:
        sys.exit(str(error))
