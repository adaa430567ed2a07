"""A model and a recipe fitted to a machine's GPUs, for Slime."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from appliance.errors import UserError
from appliance.machine.detect import Machine
from appliance.machine.gpus import gpu_notes
from appliance.recipe.schema import GpusConfig, Recipe
from appliance.trainers.model.positions import check_positions
from appliance.trainers.slime.plan.argv import flags_in, number
from appliance.trainers.slime.plan.engines import MEMORY_FRACTION, EngineLayout, choose_serving
from appliance.trainers.slime.plan.gpus import split
from appliance.trainers.slime.plan.model_flags import ModelShape
from appliance.trainers.slime.plan.parallelism import Parallelism, choose_training
from appliance.utils.text import one_line

__all__ = ["Layout", "fit", "split"]

_PROCESS_GIB = 3.0
"""Host memory for the process behind each GPU."""
_EPISODES_PER_CORE = 2
_PARTIAL_GRADIENT = (
    "With context parallelism, Slime passes no gradient between the GPUs' parts of an episode in "
    "linear-attention layers. A shorter model.context, or another gpus.train, may avoid it."
)
_PLANNED = {
    "--actor-num-gpus-per-node": "gpus.train",
    "--rollout-num-gpus": "gpus.serve",
    "--tensor-model-parallel-size": "slime.tensor_parallel",
    "--context-parallel-size": "slime.context_parallel",
    "--expert-model-parallel-size": "slime.expert_parallel",
    "--optimizer-cpu-offload": "slime.optimizer_offload",
    "--rollout-num-gpus-per-engine": "slime.gpus_per_engine",
    "--actor-num-nodes": "cluster.train_nodes",
    "--pipeline-model-parallel-size": "slime.pipeline_parallel",
    "--expert-tensor-parallel-size": "",
    "--colocate": "",
    "--recompute-granularity": "",
    "--recompute-num-layers": "",
    "--sglang-tp-size": "slime.gpus_per_engine",
}
"""Flags that would change the layout behind the estimate's back, and the keys that change it openly."""


@dataclass(frozen=True)
class Layout:
    train_gpus: tuple[int, ...]
    serve_gpus: tuple[int, ...]
    data_parallel: int
    concurrency: int
    host_memory_gib: float
    """For the trainer and the engines. Sandboxes get what is left."""
    checkpoint_gib: float
    flags: tuple[str, ...]
    estimate: tuple[str, ...]
    notes: tuple[str, ...]


def fit(recipe: Recipe, machine: Machine, shape: ModelShape) -> Layout:
    """If halves would cost a model with linear attention part of its gradient, the nearest split that does not."""
    halves = _fit(recipe, machine, shape)
    if (
        _PARTIAL_GRADIENT not in halves.notes
        or recipe.gpus != GpusConfig()
        or recipe.slime.context_parallel
        or recipe.cluster.train_nodes
    ):
        return halves
    half, total = len(halves.train_gpus), len(halves.train_gpus + halves.serve_gpus)
    for count in sorted(range(1, total), key=lambda count: (abs(count - half), -count)):
        with suppress(UserError):
            other = _fit(recipe.model_copy(update={"gpus": GpusConfig(train=count)}), machine, shape)
            if _PARTIAL_GRADIENT not in other.notes:
                return other
    return halves


def _fit(recipe: Recipe, machine: Machine, shape: ModelShape) -> Layout:
    train, serve = split(recipe, machine)
    check_positions(recipe.model.context, shape.sizes.positions)
    tokens, fraction = _from_flags(recipe)
    here = (tuple(machine.by_index),) * 2 if recipe.cluster.train_nodes else (train, serve)
    train_gib, serve_gib = (min(machine.by_index[each].memory_gib for each in side) for side in here)
    processes = _PROCESS_GIB * len(used := sorted({*here[0], *here[1]}))
    training = choose_training(recipe, shape.sizes, len(train), train_gib, machine.memory_gib - processes, tokens)
    if 0 < tokens * training.context < recipe.model.context:
        raise UserError(
            f"--max-tokens-per-gpu {tokens} x context parallelism {training.context} = {tokens * training.context} "
            f"tokens, fewer than an episode of model.context = {recipe.model.context}. Slime would not cut it.",
            "Remove the flag from slime.flags. To save memory, lower model.context or raise slime.context_parallel.",
        )
    serving = choose_serving(recipe, shape.sizes, len(serve), serve_gib, fraction)
    host = training.host_gib + processes
    limits = _limits(recipe, machine, serving, host)
    asked = "concurrency" in recipe.train.model_fields_set
    concurrency = recipe.train.concurrency if asked else min(*limits.values(), 4096)
    return Layout(
        train_gpus=train,
        serve_gpus=serve,
        data_parallel=training.data,
        concurrency=concurrency,
        host_memory_gib=round(host, 1),
        checkpoint_gib=training.checkpoint_gib,
        flags=(
            *training.flags,
            *serving.flags,
            *["--num-gpus-per-node", str(len(used))] * bool(recipe.cluster.train_nodes),
        ),
        estimate=(
            f"Each training GPU ({training.title}; {shape.parameters / 1e9:.2f} billion parameters):",
            *training.lines(train_gib),
            f"Each serving GPU (engines: {serving.engines}, GPUs for each: {serving.per_engine}):",
            *serving.lines(),
            f"Host memory: {host:.0f} of {machine.memory_gib:.0f} GiB, before sandboxes.",
            f"Disk: {training.checkpoint_gib:.0f} GiB a checkpoint, and "
            f"{recipe.train.keep_checkpoints + 1} at once, besides the best.",
            f"Episodes at once: {concurrency}, {'from train.concurrency' if asked else 'the least of these'}:",
            *(f"{count:7d}  {what}" for what, count in limits.items()),
        ),
        notes=(*gpu_notes(machine, used), *_notes(training, limits, concurrency)),
    )


def _from_flags(recipe: Recipe) -> tuple[int, float]:
    """The tokens per GPU and the engines' share of memory, which the user's own flags may set."""
    flags = dict(flags_in([*recipe.slime.model_flags, *recipe.slime.flags]))
    for flag, key in _PLANNED.items():
        if flag in flags:
            raise UserError(
                f"The recipe's flags for Slime have {flag}, which the plan decides.",
                f"Set {key} instead." if key else "Remove it.",
            )
    tokens, fraction = flags.get("--max-tokens-per-gpu", "1"), flags.get("--sglang-mem-fraction-static")
    if not (tokens.isdecimal() and len(tokens) < 10 and int(tokens)):
        raise UserError(f"--max-tokens-per-gpu {one_line(tokens)} is not a count of tokens.", "Correct slime.flags.")
    share = MEMORY_FRACTION if fraction is None else number(fraction) or 0
    if not 0 < share < 1:
        cause = f"--sglang-mem-fraction-static {one_line(fraction or '')} is not between 0 and 1."
        raise UserError(cause, "Correct slime.flags.")
    return int(tokens) if "--max-tokens-per-gpu" in flags else 0, share


def _limits(recipe: Recipe, machine: Machine, serving: EngineLayout, host_gib: float) -> dict[str, int]:
    """Running episodes are on average half way through their context, and few sandboxes reach their memory limit."""
    train, sandbox_gib = recipe.train, recipe.sandbox.memory_mib / 1024 / 2
    limits = {
        "the batches that train.max_staleness lets run": train.groups * train.group_size * (train.max_staleness + 1),
        "the engines' caches, at half the context each": serving.engines * serving.episodes(0.5),
        f"the free cores, at {_EPISODES_PER_CORE} episodes each": _EPISODES_PER_CORE * machine.free_cpus,
        "free host memory, at half of sandbox.memory_mib each": int((machine.free_memory_gib - host_gib) / sandbox_gib),
    }
    # Other machines hold new sandboxes back by themselves.
    known = 2 if recipe.cluster.address or recipe.sandbox.swerex else None
    return {what: max(1, count) for what, count in list(limits.items())[:known]}


def _notes(training: Parallelism, limits: dict[str, int], concurrency: int) -> Iterator[str]:
    for what, count in list(limits.items())[1:]:
        if count < concurrency:
            yield f"train.concurrency = {concurrency} is above the {count} estimated for {what}."
    if training.context > 1 and training.sizes.linear.layers:
        yield _PARTIAL_GRADIENT
