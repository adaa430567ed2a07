"""An estimate of the embedded trainer's memory on one GPU. It only informs: that trainer takes any architecture."""

from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import GIB, Machine
from appliance.plan.config import Config
from appliance.plan.sizes import sizes_of
from appliance.plan.training import USABLE
from appliance.recipe.schema import Recipe

_CACHE_SHARE = 0.2
_RUNTIME_GIB = 2.0


def embedded_estimate(recipe: Recipe, machine: Machine, folder: Path) -> list[str]:
    """Notes for the plan. There are none without a GPU, or if the sizes cannot be read from the config."""
    if not machine.gpus:
        return []
    try:
        sizes = sizes_of(Config.read(folder))
    except UserError:
        return []
    gpu, train, context = machine.gpus[0], recipe.train, recipe.model.context
    each = 8 if train.lora_rank else 20 + 4 * (train.kl > 0)
    # In float32, PyTorch may have no fused kernel for grouped heads. Then the scores exist, with softmax and gradient.
    activations = sizes.layers * sizes.hidden + 6 * sizes.ffn + 3 * sizes.heads * context
    terms = {
        f"weights ({sizes.parameters / 1e9:.2f} billion x {each} bytes)": each * sizes.parameters / GIB,
        f"an episode of {context:,} tokens": 4 * context * activations / GIB,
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
