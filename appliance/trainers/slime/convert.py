"""A model's weights in Megatron's `torch_dist` format, converted once."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import InfraError
from appliance.machine.detect import GIB, Gpu, this_machine
from appliance.trainers.slime.stack.stack import Stack
from appliance.utils.commands import CommandFailed
from appliance.utils.files import new_folder
from appliance.utils.locks import locked
from appliance.utils.paths import home
from appliance.utils.progress import Progress

TRACKER = "latest_checkpointed_iteration.txt"
_SECONDS = 2 * 3600
_USABLE_MEMORY = 0.6
"""The share of a GPU that weights may take. Pipeline stages are uneven, and loading and saving make copies."""


def converted_folder(model: Path, flags: Sequence[str], stack: Stack) -> Path:
    if model.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", model.name):
        name, revision = model.parent.parent.name.removeprefix("models--"), [model.name]
    else:
        files = [model / "config.json", *sorted(model.glob("*.safetensors"))]
        found = [(path.name, path.stat()) for path in files if path.is_file()]
        name = model.resolve().name
        revision = [str(model.resolve()), *(f"{file} {stat.st_size} {stat.st_mtime_ns}" for file, stat in found)]
    key = hashlib.sha256(json.dumps([revision, list(flags), stack.key]).encode()).hexdigest()[:16]
    return home() / "weights" / f"{re.sub(r'[^A-Za-z0-9.-]', '_', name)[:80]}-{key}"


def convert(model: Path, flags: Sequence[str], stack: Stack, gpus: Sequence[int], progress: Progress) -> Path:
    """The folder for Slime's `--ref-load`. Uses as few of `gpus` as hold the model."""
    final = converted_folder(model, flags, stack)
    if not _lacking(final):
        return final
    progress("Converting the weights")
    with locked(final.with_name(f"{final.name}.lock"), "another conversion of this model", _SECONDS):
        if not _lacking(final):
            return final
        weights_gib = sum(path.stat().st_size for path in model.glob("*.safetensors")) / GIB
        used = gpus_for(weights_gib, gpus, this_machine().gpus)
        with new_folder(final) as partial:
            tool = stack.slime / "tools" / "convert_hf_to_torch_dist.py"
            ranks = ["-m", "appliance.trainers.slime.worker.tools", str(max(1, len(used))), str(tool)]
            try:
                stack.run(
                    "Converting the weights",
                    [*ranks, *conversion_flags(model, flags, partial)],
                    gpus=used,
                    readable=[model],
                    writable=[partial],
                    seconds=_SECONDS,
                    progress=progress,
                )
            except CommandFailed as error:
                fix = "If shapes or names differ, correct slime.model_flags. Else check the disk and the GPUs' memory."
                raise CommandFailed(error.cause, error.fix or fix) from error
            if lacking := _lacking(partial):
                raise InfraError(
                    f"Slime's converter ended without writing {lacking}.", f"Check the free space at {final.parent}."
                )
    return final


def conversion_flags(model: Path, flags: Sequence[str], out: Path) -> list[str]:
    # With the fusion, which only training would use, Megatron does not build a model unless apex is installed.
    return [*flags, "--no-gradient-accumulation-fusion", "--hf-checkpoint", str(model), "--save", str(out)]


def gpus_for(weights_gib: float, offered: Sequence[int], present: Sequence[Gpu]) -> Sequence[int]:
    """The converter makes each GPU a pipeline stage, and finds stages for any model only if they are a power of two."""
    memory = min((gpu.memory_gib for gpu in present if gpu.index in offered), default=80)
    count = 1
    while count < len(offered) and weights_gib > count * memory * _USABLE_MEMORY:
        count *= 2
    return offered[:count]


def _lacking(folder: Path) -> str:
    for name in (TRACKER, "release/.metadata", "release/common.pt", "release/*.distcp"):
        if not any(path.stat().st_size for path in folder.glob(name)):
            return name
    return "" if (folder / TRACKER).read_text().strip() == "release" else TRACKER
