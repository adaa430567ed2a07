"""Judges what `appliance.trainers.slime.worker.selfcheck` finds inside the stack."""

import json
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.trainers.slime.stack.steps import release
from appliance.trainers.slime.worker.selfcheck import MARK
from appliance.utils.commands import CommandFailed

_SELFCHECK = ("-m", "appliance.trainers.slime.worker.selfcheck")
_KERNEL_FIX = "Check with `nvidia-smi` that the GPU is free and healthy, and that the driver is new enough."
_NCCL_FIX = (
    "Launch again with NCCL_DEBUG=INFO and read the log. On a box with NVSwitch, nvidia-fabricmanager must be running. "
    "In a container, /dev/shm needs several GiB. NCCL_P2P_DISABLE=1 works around broken links between GPUs."
)

Check = Callable[[str, Sequence[str]], list[str]]


def verify(
    check: Check, wanted: Mapping[str, str], origins: Mapping[str, Path], gpus: Sequence[int], repair: str
) -> list[str]:
    def ask(what: str, fix: str, *arguments: str) -> dict[str, str]:
        try:
            lines = check(what, [*_SELFCHECK, *arguments])
        except CommandFailed as error:
            raise InfraError(error.cause, fix) from error
        return dict(json.loads(line.partition(MARK)[2]) for line in lines if MARK in line)

    lines = _judge_versions(ask("Reading the stack's versions", repair, "versions", *wanted), wanted, repair)
    for module, place in ask("Finding Slime and Megatron-LM", repair, "origins", *origins).items():
        if not Path(place).is_relative_to(origins[module]):
            raise UserError(
                f"The GPU stack takes {module} from {place or 'nowhere'}, not from our checkout {origins[module]}.",
                "Uninstall that copy. If our checkout is damaged, remove it and launch again.",
            )
    if gpus:
        ask("Loading the stack's compiled parts", repair, "imports")
        numbers = list(map(str, gpus))
        found = ask("Running a kernel on each GPU", _KERNEL_FIX, "kernels", *numbers)
        found |= ask("Running an all-reduce", _NCCL_FIX, "all-reduce", *numbers)
        lines += [f"{name}: {result}" for name, result in found.items()]
    return lines


def _judge_versions(found: Mapping[str, str], wanted: Mapping[str, str], repair: str) -> list[str]:
    lines, broken = [], []
    for name, version in wanted.items():
        have = found.get(name, "")
        line = f"{name}: {have or 'missing'}"
        # A build's label, such as +cu129, is no other version.
        if version and have.partition("+")[0] != version:
            line += f", wanted {version}"
        if not have or (reason := _known_to_break(name, have, found)):
            broken.append(f"{name}=={version}" if version else name)
            line += f" ({reason})" if have else ""
        elif name == "tokenizers" and have != (ours := metadata.version(name)):
            line += f" (the gateway has {ours}, and sends the engine only token ids)"
        lines.append(line)
    if broken:
        raise UserError(
            "\n  ".join(["The GPU stack cannot train:", *lines]),
            f"{repair} To mend a stack of your own, run `pip install --no-build-isolation {' '.join(broken)}` in it.",
        )
    return lines


def _known_to_break(name: str, version: str, found: Mapping[str, str]) -> str:
    if name == "numpy" and release(version) >= (2,):
        return "Slime's trainer refuses NumPy 2"
    if name == "scipy" and release(version) >= (1, 18):
        return "it needs NumPy 2"
    if name == "transformers" and release(version) < (5,):
        return "SGLang needs version 5"
    if name == "transformer-engine-torch" and release(version) != release(found.get("transformer-engine") or version):
        return "it must match transformer-engine"
    return ""
