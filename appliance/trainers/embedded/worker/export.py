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
from appliance.trainers.embedded.worker.lora import layer_number
from appliance.trainers.embedded.worker.models import load_model
from appliance.trainers.embedded.worker.policy import adapt, trainable_weights
from appliance.trainers.embedded.worker.quantize import mark_export
from appliance.trainers.embedded.worker.weight_files import UnknownTensor, under_original_names, write_weights
from appliance.trainers.embedded.worker.weights import changed_weights, merged_weights
from appliance.trainers.manifest import read_manifest
from appliance.trainers.model.files import check_finite, check_model, copy_other_files, write_model
from appliance.trainers.model.tensors import tensors_in
from appliance.utils.memory import return_free_memory


def write_trained_model(model: Any, original: Path, folder: Path) -> None:
    """Write a model that is not sharded. What has changed is in float32, and the rest is copied from `original`."""
    # On a CPU, the heap that training has left would otherwise lie under the merged weights.
    return_free_memory()
    scratch = folder / "changed"
    try:
        write_weights(under_original_names(model, changed_weights(model), original), scratch)
    except UnknownTensor:
        print("The original's tensor names are not known, so the export has those of transformers.", file=sys.stderr)
        model.save_pretrained(folder, state_dict=merged_weights(model))
        copy_other_files(original, folder)
        check_finite(tensors_in(folder))
    else:
        write_model(folder, original, tensors_in(original) | tensors_in(scratch))
        check_model(folder, original)
    shutil.rmtree(scratch)


def export_checkpoint(original: Path, checkpoint: Path, folder: Path) -> None:
    write_trained_model(_load_checkpoint(original, checkpoint), original, folder)
    mark_export(folder, read_manifest(checkpoint).details.get("quantize", "none"))


def _load_checkpoint(original: Path, checkpoint: Path) -> Any:
    """Return the model with the checkpoint's weights. Their names and shapes tell LoRA's rank and layers."""
    try:
        weights = load_file(checkpoint / "weights.safetensors")
    except (OSError, SafetensorError) as error:
        raise InfraError(f"The checkpoint does not load: {error}.", "Choose another with --step.") from error
    details = read_manifest(checkpoint).details
    rank = next((len(weight) for name, weight in weights.items() if ".lora_A." in name), 0)
    model = load_model(str(original), "cpu", bfloat16=details.get("bfloat16_base", False))
    if rank:
        layers = len(set(map(layer_number, weights)))
        adapt(model, rank, layers, details.get("rslora", False), details.get("quantize", "none"), "cpu")
    trainable = trainable_weights(model)
    if _shapes(weights) != _shapes(trainable):
        raise InfraError(f"The checkpoint does not fit the model in {original}.", "Put the run's own model back there.")
    for name, parameter in trainable.items():
        parameter.data = weights[name]
    return model


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _main() -> None:
    transformers.logging.disable_progress_bar()
    original, checkpoint, folder = map(Path, sys.argv[1:])
    try:
        export_checkpoint(original, checkpoint, folder)
    except (ApplianceError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
