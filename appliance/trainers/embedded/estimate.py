"""An estimate of the embedded trainer's memory on one GPU. It only informs: that trainer takes any architecture."""

from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import GIB, Machine, has_bfloat16
from appliance.machine.gpus import USABLE_GPU_SHARE
from appliance.recipe.schema import Recipe
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.sizes import ModelSizes, sizes_of

_CACHE_SHARE = 0.2
_RUNTIME_GIB = 2.0
_LIVE_TOKENS = 2048
"""The tokens whose activations the optimizer holds at once."""
_CPU_CACHE_GIB = 1.0
_EPISODES_PER_CORE = 32
_SANDBOX_SHARE = 1 / 16
"""The share of its memory limit that a sandbox is expected to use."""
_MAX_SAMPLED_AT_ONCE = 256


def embedded_estimate(recipe: Recipe, machine: Machine, folder: Path) -> tuple[list[str], list[str]]:
    """Return the estimate's lines and any warning. There are none without a GPU, or if config.json lacks the sizes."""
    if not machine.gpus:
        return [], []
    try:
        sizes = sizes_of(HubConfig.read(folder))
    except UserError:
        return [], []
    gpu = machine.gpus[0]
    context = recipe.model.context
    number_bytes = _number_bytes(machine)
    parameter_bytes = _parameter_bytes(recipe, number_bytes)
    weights = f"weights ({sizes.parameters / 1e9:.2f} billion x {parameter_bytes} bytes)"
    terms = {
        weights: parameter_bytes * sizes.parameters / GIB,
        f"an episode of {context:,} tokens": _episode_bytes(sizes, context, number_bytes) / GIB,
        "the sampler's cache": _CACHE_SHARE * gpu.memory_gib,
        "CUDA": _RUNTIME_GIB,
    }
    total = sum(terms.values())
    parts = ", ".join(f"{gib:.1f} for {what}" for what, gib in terms.items())
    warnings = []
    figures = [f"The embedded trainer needs an estimated {total:.1f} of the GPU's {gpu.memory_gib:g} GiB: {parts}."]
    if total > USABLE_GPU_SHARE * gpu.memory_gib - gpu.used_gib:
        busy = f", with {gpu.used_gib:g} GiB in use already" if gpu.used_gib else ""
        lora = "" if recipe.train.lora_rank else ", set train.lora_rank"
        warnings.append(
            f"The estimated {total:.1f} GiB may not fit the GPU{busy}. "
            f"Lower model.context{lora}, or choose a smaller model."
        )
    return figures, warnings


def embedded_concurrency(recipe: Recipe, machine: Machine, folder: Path) -> int:
    """Return how many episodes should run at once.

    Episodes here mostly wait for the sampler, so a core and a GiB go much further than beside SGLang.
    """
    sizes = sizes_of(HubConfig.read(folder))
    cache_gib = _CACHE_SHARE * machine.gpus[0].memory_gib if machine.gpus else _CPU_CACHE_GIB
    token_bytes = 2 * _number_bytes(machine) * max(1, sizes.attention_layers) * sizes.kv_heads * sizes.head_size
    limits = [_MAX_SAMPLED_AT_ONCE, cache_gib * GIB / (token_bytes * recipe.model.context / 2)]
    if not (recipe.cluster.address or recipe.sandbox.swerex):
        sandbox_gib = _SANDBOX_SHARE * recipe.sandbox.memory_mib / 1024
        limits += [_EPISODES_PER_CORE * machine.free_cpus, machine.free_memory_gib / sandbox_gib]
    # The episodes of a group share their prompt.
    return max(recipe.train.group_size, int(min(limits)))


def _number_bytes(machine: Machine) -> int:
    return 2 if machine.gpus and has_bfloat16(machine.gpus[0]) else 4


def _parameter_bytes(recipe: Recipe, number_bytes: int) -> int:
    """The bytes for one parameter, in the sampler and the learner together."""
    if recipe.train.lora_rank:
        return 2 * number_bytes
    # The KL term needs a float32 copy of the model as its reference.
    return 24 if recipe.train.kl > 0 else 20


def _episode_bytes(sizes: ModelSizes, context: int, number_bytes: int) -> int:
    """The bytes that training on an episode of `context` tokens takes."""
    if sizes.attention_layers != sizes.layers:
        # A model that shares no prefixes keeps each layer's input, and one layer's activations.
        return 4 * (sizes.layers * sizes.hidden + 6 * sizes.ffn) * context
    # The keys and values of one path are held with their gradients, and once more for the chunk at work.
    states = 3 * 2 * number_bytes * sizes.attention_layers * sizes.kv_heads * sizes.head_size * context
    activations = number_bytes * sizes.layers * (12 * sizes.hidden + 5 * sizes.ffn) * min(context, _LIVE_TOKENS)
    return states + activations
