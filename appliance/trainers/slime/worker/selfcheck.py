"""Looks at the GPU stack from inside. Each finding is a line of its own, since libraries print as they like."""

import importlib
import importlib.util
import json
import sys
import tempfile
from datetime import timedelta
from importlib import metadata

MARK = "selfcheck: "
_COLLECTIVE_SECONDS = 180
_ELEMENTS = 1 << 20


def installed_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def compiled_modules() -> tuple[str, ...]:
    """Those that fail to load if they were built for another PyTorch or CUDA."""
    return ("torch", "transformer_engine.pytorch", "flash_attn", "fla.ops.gated_delta_rule", "sgl_kernel")


def device_name(rank: int) -> str:
    return f"cuda:{rank}"


def backend_name() -> str:
    return "nccl"


def _say(name: str, finding: str) -> None:
    print(MARK + json.dumps([name, finding]), flush=True)


def _versions(names: list[str]) -> None:
    for name in names:
        _say(name, installed_version(name))


def _origins(modules: list[str]) -> None:
    for module in modules:
        try:
            spec = importlib.util.find_spec(module)
        except ModuleNotFoundError:
            spec = None
        _say(module, (spec and spec.origin) or "")


def _imports(_: list[str]) -> None:
    for module in compiled_modules():
        importlib.import_module(module)


def _kernels(gpus: list[str]) -> None:
    import torch

    for rank, gpu in enumerate(gpus):
        try:
            ones = torch.ones(64, 64, dtype=torch.bfloat16, device=device_name(rank))
            right = bool((ones @ ones == 64).all())
        except (RuntimeError, AssertionError) as error:
            sys.exit(f"GPU {gpu} cannot run a kernel: {error}")
        if not right:
            sys.exit(f"GPU {gpu} multiplied two matrices wrongly.")
        _say(f"GPU {gpu}", f"multiplies matrices on {ones.device}")


def _all_reduce(gpus: list[str]) -> None:
    import torch.multiprocessing

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_reduce_as, (len(gpus), f"{folder}/meeting"), nprocs=len(gpus))  # type: ignore[attr-defined,no-untyped-call]
    _say("all-reduce", f"right on {len(gpus)} ranks over {backend_name()}")


def _reduce_as(rank: int, ranks: int, meeting: str) -> None:
    import torch
    import torch.distributed as distributed

    values = torch.full((_ELEMENTS,), rank + 1.0, device=device_name(rank))
    if values.is_cuda:
        torch.cuda.set_device(values.device)
    distributed.init_process_group(
        backend_name(), f"file://{meeting}", timedelta(seconds=_COLLECTIVE_SECONDS), world_size=ranks, rank=rank
    )
    distributed.all_reduce(values)
    if not (values == ranks * (ranks + 1) / 2).all():
        raise RuntimeError(f"The all-reduce gave rank {rank} a wrong sum.")
    distributed.destroy_process_group()


def main(arguments: list[str]) -> None:
    checks = {
        "versions": _versions,
        "origins": _origins,
        "imports": _imports,
        "kernels": _kernels,
        "all-reduce": _all_reduce,
    }
    checks[arguments[0]](arguments[1:])


if __name__ == "__main__":
    # Under its own name, so that the ranks find their function in the same module.
    importlib.import_module("appliance.trainers.slime.worker.selfcheck").main(sys.argv[1:])
