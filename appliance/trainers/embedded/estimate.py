"""An estimate of the embedded trainer's memory on one GPU. It only informs: that trainer takes any architecture."""

from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import GIB, Machine, has_bfloat16
from appliance.machine.gpus import USABLE
from appliance.recipe.schema import Recipe
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.sizes import sizes_of

_CACHE_SHARE = 0.2
_RUNTIME_GIB = 2.0
_LIVE_TOKENS = 2048
"""Those whose activations the optimizer holds at once."""
_CPU_CACHE_GIB = 1.0
_EPISODES_PER_CORE, _SANDBOX_SHARE, _MOST_SAMPLED = 32, 1 / 16, 256


def embedded_estimate(recipe: Recipe, machine: Machine, folder: Path) -> list[str]:
    """Notes for the plan. There are none without a GPU, or if the sizes cannot be read from the config."""
    if not machine.gpus:
        return []
    try:
        sizes = sizes_of(HubConfig.read(folder))
    except UserError:
        return []
    gpu, train, context = machine.gpus[0], recipe.train, recipe.model.context
    width = _width(machine)
    each = 2 * width if train.lora_rank else 20 + 4 * (train.kl > 0)
    # The keys and values of one path are held with their gradients, and once more for the chunk at work.
    states = 3 * 2 * width * sizes.attention_layers * sizes.kv_heads * sizes.head_size * context
    chunks = width * sizes.layers * (12 * sizes.hidden + 5 * sizes.ffn) * min(context, _LIVE_TOKENS)
    # A model that shares no prefixes keeps each layer's input instead, and one layer's activations.
    whole = 4 * (sizes.layers * sizes.hidden + 6 * sizes.ffn) * context
    episode = states + chunks if sizes.attention_layers == sizes.layers else whole
    terms = {
        f"weights ({sizes.parameters / 1e9:.2f} billion x {each} bytes)": each * sizes.parameters / GIB,
        f"an episode of {context:,} tokens": episode / GIB,
        "the sampler's cache": _CACHE_SHARE * gpu.memory_gib,
        "CUDA": _RUNTIME_GIB,
    }
    total, parts = sum(terms.values()), ", ".join(f"{gib:.1f} for {what}" for what, gib in terms.items())
    notes = [f"The embedded trainer needs an estimated {total:.1f} of the GPU's {gpu.memory_gib:g} GiB: {parts}."]
    if total > USABLE * gpu.memory_gib - gpu.used_gib:
        busy = f", with {gpu.used_gib:g} GiB in use already" if gpu.used_gib else ""
        lora = "" if train.lora_rank else ", set train.lora_rank"
        notes.append(f"That may not fit{busy}. Lower model.context{lora}, or choose a smaller model.")
    return notes


def embedded_concurrency(recipe: Recipe, machine: Machine, folder: Path) -> int:
    """Episodes here mostly wait for the sampler, so a core and a GiB go much further than beside SGLang."""
    sizes, train = sizes_of(HubConfig.read(folder)), recipe.train
    cache_gib = _CACHE_SHARE * machine.gpus[0].memory_gib if machine.gpus else _CPU_CACHE_GIB
    token = 2 * _width(machine) * max(1, sizes.attention_layers) * sizes.kv_heads * sizes.head_size
    limits = [_MOST_SAMPLED, cache_gib * GIB / (token * recipe.model.context / 2)]
    if not (recipe.cluster.address or recipe.sandbox.swerex):
        sandbox_gib = _SANDBOX_SHARE * recipe.sandbox.memory_mib / 1024
        limits += [_EPISODES_PER_CORE * machine.free_cpus, machine.free_memory_gib / sandbox_gib]
    # The episodes of a group share their prompt.
    return max(train.group_size, int(min(limits)))


def _width(machine: Machine) -> int:
    """The bytes of one number."""
    return 2 if any(map(has_bfloat16, machine.gpus[:1])) else 4
