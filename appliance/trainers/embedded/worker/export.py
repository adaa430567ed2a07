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
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from appliance.trainers.model.files import check_finite, check_model, copy_other_files, write_model
from appliance.trainers.model.tensors import StoredTensor, tensors_in


def write_trained_model(model: Any, weights: Mapping[str, Tensor], original: Path, folder: Path) -> None:
    """Write `weights` in float32. What the trainer never loaded, such as a vision tower, comes from `original`."""
    scratch = folder / "plain"
    model.save_pretrained(scratch, state_dict=weights)
    original_tensors = tensors_in(original)
    if trained_tensors := _under_original_names(tensors_in(scratch), original_tensors, model):
        write_model(folder, original, original_tensors | trained_tensors)
        check_model(folder, original)
    else:
        print("The original's tensor names are not known, so the export has those of transformers.", file=sys.stderr)
        for path in scratch.iterdir():
            path.rename(folder / path.name)
        copy_other_files(original, folder)
        check_finite(tensors_in(folder))
    shutil.rmtree(scratch)


def _under_original_names(
    trained: Mapping[str, StoredTensor], original: Mapping[str, StoredTensor], model: Any
) -> dict[str, StoredTensor] | None:
    """Return the trained tensors by the original's names, or None if one has no such name.

    A tied tensor gets every name that the original has for it.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied_names: dict[int, list[str]] = {}
    for name, parameter in parameters.items():
        tied_names.setdefault(id(parameter), []).append(name)
    prefix = f"{model.base_model_prefix}."
    renamed: dict[str, StoredTensor] = {}
    for name, tensor in trained.items():
        aliases = tied_names[id(parameters[name])] if name in parameters else [name]
        candidates = []
        for alias in aliases:
            candidates += [alias, alias.removeprefix(prefix), alias.replace(prefix, f"{prefix}language_model.", 1)]
        matches = [other for other in candidates if other in original and original[other].shape == tensor.shape]
        if not matches:
            return None
        renamed |= dict.fromkeys(matches, tensor)
    return renamed


def _load_learner(model: Path, checkpoint: Path) -> Learner:
    """Return a learner with the checkpoint's weights. Their names and shapes tell LoRA's settings."""
    try:
        weights = load_file(checkpoint / "weights.safetensors")
    except (OSError, SafetensorError) as error:
        raise InfraError(f"The checkpoint does not load: {error}.", "Choose another with --step.") from error
    rank = next((len(weight) for name, weight in weights.items() if ".lora_A." in name), 0)
    layers = len(set(map(layer_number, weights)))
    learner = Learner(EmbeddedSettings(model=str(model), folder="", sockets="", lora_rank=rank, lora_layers=layers))
    if _shapes(weights) != _shapes(learner.trainable):
        raise InfraError(f"The checkpoint does not fit the model in {model}.", "Put the run's own model back there.")
    for name, parameter in learner.trainable.items():
        parameter.data = weights[name]
    return learner


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _main() -> None:
    transformers.logging.disable_progress_bar()
    model, checkpoint, folder = map(Path, sys.argv[1:])
    try:
        learner = _load_learner(model, checkpoint)
        write_trained_model(learner.model, learner.merged_weights(), model, folder)
    except (ApplianceError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
