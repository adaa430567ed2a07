"""How many GPUs an engine takes, chosen by an estimate of how many episodes its cache holds."""

import math
from dataclasses import dataclass

from appliance.errors import UserError
from appliance.machine.detect import GIB
from appliance.recipe.schema import Recipe
from appliance.trainers.model.sizes import Sizes
from appliance.trainers.slime.plan.parallelism import divisors

MEMORY_FRACTION = 0.8
_RUNTIME_GIB = 2.0
_ENOUGH_EPISODES = 4
"""An engine that holds fewer spends its time reading prompts again, so it gets more GPUs if it can."""
_STATE_SHARE = 0.9 / 1.9
"""Of its cache, what SGLang sets aside for the states of linear attention."""
_STATES_PER_EPISODE = 5


@dataclass(frozen=True)
class EngineLayout:
    sizes: Sizes
    context: int
    gpus: int
    per_engine: int
    memory_gib: float
    fraction: float

    @property
    def engines(self) -> int:
        return self.gpus // self.per_engine

    @property
    def weights_gib(self) -> float:
        return 2 * self.sizes.parameters / self.per_engine / GIB

    @property
    def cache_gib(self) -> float:
        return max(0, self.fraction * self.memory_gib - _RUNTIME_GIB - self.weights_gib)

    @property
    def episode_gib(self) -> float:
        """Keys and values in bfloat16, on each of an engine's GPUs."""
        heads = math.ceil(self.sizes.kv_heads / self.per_engine)
        return 4 * max(1, self.sizes.attention_layers) * heads * self.sizes.head_size * self.context / GIB

    def episodes(self, filled: float = 1.0) -> int:
        """How many an engine holds, when each has reached that share of the context."""
        if not (linear := self.sizes.linear).layers:
            return int(self.cache_gib / (filled * self.episode_gib))
        state = linear.layers * (4 * linear.values * linear.key_size + 2 * linear.channels * linear.kernel)
        by_state = self.cache_gib * _STATE_SHARE / (_STATES_PER_EPISODE * state / self.per_engine / GIB)
        return int(min(by_state, self.cache_gib * (1 - _STATE_SHARE) / (filled * self.episode_gib)))

    def lines(self) -> list[str]:
        states = f", {_STATE_SHARE:.0%} of it for linear attention's states" if self.sizes.linear.layers else ""
        return [
            f"{self.weights_gib:7.1f} GiB  weights",
            f"{self.cache_gib:7.1f} GiB  left for the cache, in {self.fraction:.0%} of {self.memory_gib:g}{states}",
            f"{self.episode_gib:7.1f} GiB  an episode of {self.context:,} tokens: an engine holds {self.episodes()}",
        ]

    @property
    def flags(self) -> list[str]:
        return (
            f"--rollout-num-gpus {self.gpus} --rollout-num-gpus-per-engine {self.per_engine} "
            f"--sglang-mem-fraction-static {self.fraction:g} "
            # On Blackwell SGLang would choose a backend that repacks the experts, and they then cannot be updated.
            + "--sglang-moe-runner-backend triton"
            * bool(self.sizes.experts.count)
        ).split()


def choose_serving(recipe: Recipe, sizes: Sizes, gpus: int, memory_gib: float, fraction: float) -> EngineLayout:
    counts = {
        "serving GPUs": gpus,
        "attention heads": sizes.heads,
        "linear-attention heads": sizes.linear.key_heads,
        "feed-forward units": math.gcd(sizes.ffn, sizes.experts.ffn),
        "vocabulary rows": sizes.vocabulary + -sizes.vocabulary % 64,
    }
    options = [
        EngineLayout(sizes, recipe.model.context, gpus, each, memory_gib, fraction)
        for each in divisors("gpus_per_engine", recipe.slime.gpus_per_engine, counts)
        # SGLang either divides the key-value heads among the GPUs, or repeats each on several.
        if sizes.kv_heads % each == 0 or each % sizes.kv_heads == 0
    ]
    if not options:
        raise UserError(
            f"slime.gpus_per_engine = {recipe.slime.gpus_per_engine} is neither a divisor nor a multiple of the "
            f"{sizes.kv_heads} key-value heads.",
            "Change it, or remove it to let the plan choose.",
        )
    chosen = next((each for each in options if each.episodes() >= _ENOUGH_EPISODES), options[-1])
    if not chosen.episodes():
        raise UserError(
            f"An engine on {chosen.per_engine} x {memory_gib:g} GiB cannot hold the model and one episode of "
            f"model.context = {recipe.model.context} tokens. The estimate for each GPU:\n" + "\n".join(chosen.lines()),
            ("Raise slime.gpus_per_engine, lower" if recipe.slime.gpus_per_engine else "Lower")
            + " model.context, give gpus.serve more GPUs, or choose a smaller model.",
        )
    return chosen
