"""Which GPUs train, and which serve."""

from collections.abc import Iterator, Sequence

from appliance.errors import UserError
from appliance.machine.detect import Gpu, Machine, has_bfloat16
from appliance.recipe.schema import Recipe
from appliance.utils.text import one_line

BUSY_GIB = 2.0
"""The driver alone takes up to about 1 GiB of an idle GPU."""
_LEAST_SHARE, _AMPLE_GIB = 0.55, 70


def split(recipe: Recipe, machine: Machine) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The training and the serving GPUs, as nvidia-smi numbers them. In a cluster they are counted through."""
    gpus, cluster = machine.by_index, recipe.cluster
    if cluster.train_nodes:
        if not gpus or not all(map(has_bfloat16, gpus.values())):
            raise UserError(
                "A cluster's plan takes each node to be like this machine, which has no GPUs with bfloat16.",
                "Launch on one of the GPU nodes, or give `plan` --machine the `doctor --json` of one.",
            )
        numbers = tuple(range(len(gpus) * (cluster.train_nodes + cluster.serve_nodes)))
        return numbers[: len(gpus) * cluster.train_nodes], numbers[len(gpus) * cluster.train_nodes :]
    if len(gpus) < 2:
        raise UserError(
            f"Slime needs at least 2 GPUs, one to train and one to serve, and {len(gpus)} can be seen.",
            'Check CUDA_VISIBLE_DEVICES, or set train.trainer = "embedded", as the recipes single-gpu and starter do.',
        )
    if max(recipe.gpus.train, 1) + max(recipe.gpus.serve, 1) <= len(strong := strong_gpus(machine)):
        gpus = strong
    train, serve = _counts(recipe, len(gpus))
    # Slime sorts its GPUs and gives the first ones to training.
    used = sorted(sorted(gpus, key=lambda index: gpus[index].used_gib >= BUSY_GIB)[: train + serve])
    for index in used:
        if not has_bfloat16(gpus[index]):
            raise UserError(
                f"GPU {index} ({one_line(gpus[index].name)}) has compute capability "
                f"{one_line(gpus[index].capability)}. Slime needs 8.0 or later, for bfloat16 and flash attention.",
                'Leave it out of CUDA_VISIBLE_DEVICES, or set train.trainer = "embedded".',
            )
    return tuple(used[:train]), tuple(used[train:])


def strong_gpus(machine: Machine) -> dict[int, Gpu]:
    """Without those that would only hold the others back, such as a display's card."""
    able = {index: gpu for index, gpu in machine.by_index.items() if has_bfloat16(gpu)}
    largest = max((gpu.memory_gib for gpu in able.values()), default=0)
    return {index: gpu for index, gpu in able.items() if gpu.memory_gib >= min(_LEAST_SHARE * largest, _AMPLE_GIB)}


def gpu_notes(machine: Machine, used: Sequence[int]) -> Iterator[str]:
    gpus = machine.by_index
    if len(kinds := {f"{one_line(gpus[each].name)}, {gpus[each].memory_gib:.0f} GiB" for each in used}) > 1:
        yield (
            f"The GPUs are mixed ({'; '.join(sorted(kinds))}). Each side is planned for its smallest, "
            "and runs at the pace of its slowest."
        )
    for index, gpu in gpus.items():
        if gpu.used_gib >= BUSY_GIB:
            outcome = "The plan counts on all of its memory" if index in used else "It is left out"
            yield f"GPU {index} is busy: {gpu.used_gib:g} of {gpu.memory_gib:g} GiB are in use. {outcome}."
    if len(used) < len(gpus):
        weak = ", ".join(map(str, sorted(set(gpus) - set(strong_gpus(machine)) - set(used))))
        why = f" Too small or too old beside the others: GPU {weak}." if weak else ""
        yield f"The run uses {len(used)} of the {len(gpus)} GPUs.{why}"


def _counts(recipe: Recipe, total: int) -> tuple[int, int]:
    """A side that is not set gets the rest. Of an odd number, serving gets more: any count of engines works."""
    train = recipe.gpus.train or (max(1, total - recipe.gpus.serve) if recipe.gpus.serve else total // 2)
    serve = recipe.gpus.serve or max(1, total - train)
    if train + serve > total:
        raise UserError(
            f"{train} training + {serve} serving = {train + serve} GPUs, and only {total} can be seen.",
            f"Set gpus.train and gpus.serve to at most {total} together, or check CUDA_VISIBLE_DEVICES.",
        )
    return train, serve
