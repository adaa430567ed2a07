"""Converts a Hugging Face model's weights to Megatron's `torch_dist` format, and caches the result."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import InfraError
from appliance.machine.detect import GIB, Gpu, this_machine
from appliance.store.base_model import model_digests
from appliance.trainers.slime.stack.stack import Stack
from appliance.trainers.slime.worker.checkpoints import TRACKER_FILE
from appliance.utils.commands import CommandFailed
from appliance.utils.files import new_folder
from appliance.utils.locks import file_lock
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_SECONDS = 2 * 3600
_USABLE_MEMORY = 0.6
"""The share of a GPU that weights may take. Pipeline stages are uneven, and loading and saving make copies."""


def converted_folder(model: Path, flags: Sequence[str], stack: Stack) -> Path:
    """The cache folder of a converted model. Its name depends on the files' content, the flags and the stack."""
    is_hub_snapshot = model.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", model.name)
    if is_hub_snapshot:
        name = model.parent.parent.name.removeprefix("models--")
        revision = [model.name]
    else:
        name = model.resolve().name
        revision = [f"{file} {digest}" for file, digest in model_digests(model).items()]
    key = hashlib.sha256(json.dumps([revision, list(flags), stack.key]).encode()).hexdigest()[:16]
    safe_name = re.sub(r"[^A-Za-z0-9.-]", "_", name)[:80]
    return home() / "weights" / f"{safe_name}-{key}"


def convert_weights(model: Path, flags: Sequence[str], stack: Stack, gpus: Sequence[int], progress: Progress) -> Path:
    """Convert a model unless that is done, on as few of `gpus` as hold it. Returns the folder for `--ref-load`."""
    final = converted_folder(model, flags, stack)
    if not _missing_file(final):
        return final
    progress("Converting the weights")
    with file_lock(final.with_name(f"{final.name}.lock"), "another conversion of this model", _SECONDS):
        if not _missing_file(final):
            return final
        weights_gib = sum(path.stat().st_size for path in model.glob("*.safetensors")) / GIB
        used_gpus = conversion_gpus(weights_gib, gpus, this_machine().gpus)
        with new_folder(final) as partial:
            tool = stack.slime / "tools" / "convert_hf_to_torch_dist.py"
            launcher = ["-m", "appliance.trainers.slime.worker.tools", str(max(1, len(used_gpus))), str(tool)]
            try:
                stack.run(
                    "Converting the weights",
                    [*launcher, *conversion_flags(model, flags, partial)],
                    gpus=used_gpus,
                    readable=[model],
                    writable=[partial],
                    seconds=_SECONDS,
                    progress=progress,
                )
            except CommandFailed as error:
                fix = "If shapes or names differ, correct slime.model_flags. Else check the disk and the GPUs' memory."
                raise CommandFailed(error.cause, error.fix or fix) from error
            if missing := _missing_file(partial):
                raise InfraError(
                    f"Slime's converter ended without writing {missing}.", f"Check the free space at {final.parent}."
                )
    return final


def conversion_flags(model: Path, flags: Sequence[str], out: Path) -> list[str]:
    # With the fusion, which only training would use, Megatron does not build a model unless apex is installed.
    return [*flags, "--no-gradient-accumulation-fusion", "--hf-checkpoint", str(model), "--save", str(out)]


def conversion_gpus(weights_gib: float, offered: Sequence[int], machine_gpus: Sequence[Gpu]) -> Sequence[int]:
    """The fewest of the offered GPUs that hold the weights, doubling the count from one.

    The converter makes each GPU a pipeline stage, and finds stages for any model only if they are a power of two.
    """
    memory_gib = min((gpu.memory_gib for gpu in machine_gpus if gpu.index in offered), default=80)
    count = 1
    while count < len(offered) and weights_gib > count * memory_gib * _USABLE_MEMORY:
        count *= 2
    return offered[:count]


def _missing_file(folder: Path) -> str:
    """The name of a file of a converted model that is missing, empty or wrong. It is empty if all are there."""
    for pattern in (TRACKER_FILE, "release/.metadata", "release/common.pt", "release/*.distcp"):
        if not any(path.stat().st_size for path in folder.glob(pattern)):
            return pattern
    return "" if (folder / TRACKER_FILE).read_text().strip() == "release" else TRACKER_FILE
