"""How the model is spread over the training GPUs, chosen by an estimate of their memory.

The estimate counts what Slime's code allocates for one micro-batch that holds a whole episode, with every layer
recomputed. It has not been measured on a GPU. docs/planning.md explains each term.
"""

import math
from dataclasses import dataclass
from itertools import product

from appliance.errors import UserError
from appliance.machine.detect import GIB
from appliance.machine.gpus import USABLE
from appliance.recipe.schema import Recipe
from appliance.trainers.model.sizes import Sizes

_RUNTIME_GIB = 4.0
_PADDING = 128
"""Slime pads a micro-batch, and Megatron the vocabulary, to this many for each tensor-parallel GPU."""
_LOGIT_COPIES = 3
"""Slime's loss holds two at once. The third is for the bfloat16 logits, and the blocks that the allocator keeps."""
_UNEVEN_ROUTING = 2


@dataclass(frozen=True)
class Parallelism:
    recipe: Recipe
    sizes: Sizes
    gpus: int
    tensor: int
    context: int
    expert: int
    offload: bool
    least_tokens: int = 0
    pipeline: int = 1

    @property
    def data(self) -> int:
        return self.gpus // (self.tensor * self.context * self.pipeline)

    @property
    def nodes(self) -> int:
        return self.recipe.cluster.train_nodes or 1

    @property
    def tokens(self) -> int:
        """On each GPU. Slime cuts no sample, so the context-parallel GPUs together must hold the longest."""
        return self._padded(max(self.least_tokens, math.ceil(self.recipe.model.context / self.context)))

    @property
    def terms(self) -> dict[str, float]:
        """GiB on each GPU, by what takes them."""
        layer, logits = self._layer_bytes() / GIB, self._copies * self.logits_gib
        held = self._held
        # The first stage of a pipeline has fewer layers, but as many more micro-batches under way.
        inputs = 2 * self.sizes.layers * self.sizes.hidden * self.tokens / self.tensor
        # The logits are gone before the first layer is recomputed, so only the larger of the two counts.
        peak = (
            f"float32 logits, {self.tokens:,} tokens x {self._vocabulary:,} of the vocabulary "
            f"= {self.logits_gib:.1f} GiB, {self._copies} copies"
            if logits >= layer
            else f"one layer's activations, which outweigh the logits ({logits:.1f} GiB)"
        )
        optimizer = "optimizer, kept in host memory" if self.offload else "optimizer"
        return {
            f"weights and gradients, {held / 1e9:.2f} billion x 6 bytes": 6 * held / GIB,
            optimizer: 0 if self.offload else 12 * self._optimized / GIB,
            "each layer's input": inputs / GIB,
            peak: max(logits, layer),
            "CUDA, NCCL and weight transfer": _RUNTIME_GIB,
        }

    @property
    def logits_gib(self) -> float:
        return 4 * self.tokens * self._vocabulary / GIB

    @property
    def gpu_gib(self) -> float:
        return sum(self.terms.values())

    @property
    def host_gib(self) -> float:
        """On one node. Each rank keeps its weights in host memory, and with a KL term the reference model's."""
        copies = 2 * (1 + (self.recipe.train.kl > 0)) * self._held
        # An offloaded optimizer also has float32 gradients. One that is not passes through the host when it is saved.
        return self.gpus / self.nodes * (copies + (16 if self.offload else 14) * self._optimized) / GIB

    @property
    def checkpoint_gib(self) -> float:
        """The weights once, and each rank's part of the optimizer, also of what tensor parallelism repeats."""
        return (2 * self.sizes.parameters + 12 * self.gpus * self._optimized) / GIB

    @property
    def title(self) -> str:
        experts = f", expert {self.expert}" if self.sizes.experts.count else ""
        stages = f" x pipeline {self.pipeline}" * (self.pipeline > 1)
        return f"tensor {self.tensor} x context {self.context}{stages} x data {self.data}{experts}"

    def lines(self, memory_gib: float) -> list[str]:
        return [
            *(f"{gib:7.1f} GiB  {what}" for what, gib in self.terms.items()),
            f"{self.gpu_gib:7.1f} GiB  in all, of {USABLE * memory_gib:.1f} usable ({USABLE:.0%} of {memory_gib:g})",
        ]

    @property
    def flags(self) -> list[str]:
        return (
            f"--actor-num-nodes {self.nodes} --actor-num-gpus-per-node {self.gpus // self.nodes} "
            f"--pipeline-model-parallel-size {self.pipeline} {self._uneven_stages}"
            f"--tensor-model-parallel-size {self.tensor} --context-parallel-size {self.context} "
            f"--expert-model-parallel-size {self.expert} --expert-tensor-parallel-size 1 "
            + "--sequence-parallel " * (self.tensor > 1)
            # Megatron wants twice the context parallelism to divide this, and Slime's placeholder is 4096.
            + f"--seq-length {self.tokens * self.context} " * (self.context > 1)
            + "--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer " * self.offload
            + "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "
            f"--use-dynamic-batch-size --max-tokens-per-gpu {self.tokens} --log-probs-chunk-size 256 "
            "--attention-backend flash"
        ).split()

    @property
    def _uneven_stages(self) -> str:
        """The two ends have the embedding and the logits, so they get the fewer layers."""
        most, lacking = math.ceil(self.sizes.layers / self.pipeline), -self.sizes.layers % self.pipeline
        first, last = most - lacking // 2, most - (lacking + 1) // 2
        return f"--decoder-first-pipeline-num-layers {first} --decoder-last-pipeline-num-layers {last} " * bool(lacking)

    @property
    def _held(self) -> float:
        """The parameters on one GPU, of the largest stage with an embedding."""
        share = math.ceil(self.sizes.layers / self.pipeline) / self.sizes.layers
        embedding = self._vocabulary * self.sizes.hidden * (self.pipeline > 1)
        return share * (self._dense + self.sizes.expert_parameters / self.expert) + embedding

    @property
    def _copies(self) -> int:
        return _LOGIT_COPIES + (self.recipe.train.temperature != 1)

    @property
    def _vocabulary(self) -> int:
        return self._padded(self.sizes.vocabulary) // self.tensor

    @property
    def _dense(self) -> float:
        return self.sizes.split_parameters / self.tensor + self.sizes.whole_parameters

    @property
    def _optimized(self) -> float:
        """GPUs that hold the same parameters share their optimizer state."""
        return (self._dense * self.tensor + self.sizes.expert_parameters) / self.gpus

    def _padded(self, count: int) -> int:
        return count + -count % (_PADDING * self.tensor)

    def _layer_bytes(self) -> float:
        """bfloat16 activations of the widest layer, and as much again for their gradients."""
        sizes, experts, linear = self.sizes, self.sizes.experts, self.sizes.linear
        routed = _UNEVEN_ROUTING * experts.active * (2 * sizes.hidden + 3 * experts.ffn) + 3 * experts.shared_ffn
        ffn = max(3 * sizes.ffn * bool(sizes.dense_layers), routed) / self.tensor
        attention = 3 * sizes.qkv_width / self.tensor
        # Slime gathers the whole sequence on every GPU for linear attention.
        mixer = self.context * (2 * linear.channels + 10 * linear.values)
        return 4 * self.tokens * (4 * sizes.hidden + ffn + max(attention, mixer))


def choose_training(
    recipe: Recipe, sizes: Sizes, gpus: int, memory_gib: float, host_gib: float, least_tokens: int = 0
) -> Parallelism:
    """The first layout that fits `memory_gib` on each GPU and `host_gib` beside them."""
    layouts = sorted(_layouts(recipe, sizes, gpus, least_tokens), key=_cost)
    on_gpu = [each for each in layouts if each.gpu_gib <= USABLE * memory_gib]
    if fitting := [each for each in on_gpu if each.host_gib <= host_gib]:
        return fitting[0]
    if on_gpu:
        least = min(on_gpu, key=lambda each: each.host_gib)
        raise UserError(
            f"Training needs an estimated {least.host_gib:.0f} GiB of host memory, for copies of the weights and the "
            f"optimizer's state, and {max(0, host_gib):.0f} GiB are left beside the engines and Ray.",
            "Choose a smaller model, or a machine with more memory.",
        )
    least = min(layouts, key=lambda each: each.gpu_gib)
    keys = ("tensor_parallel", "context_parallel", "expert_parallel", "pipeline_parallel")
    fixed = [f"slime.{key}" for key in keys if getattr(recipe.slime, key)]
    fixed += ["slime.optimizer_offload"] * (recipe.slime.optimizer_offload is False)
    fixed += ["--max-tokens-per-gpu"] * bool(least_tokens)
    raise UserError(
        f"Episodes of model.context = {recipe.model.context} tokens cannot be trained on {gpus} x {memory_gib:g} GiB. "
        f"The estimate for each GPU in the leanest layout ({least.title}):\n" + "\n".join(least.lines(memory_gib)),
        (f"Leave {' and '.join(fixed)} to the plan, lower" if fixed else "Lower")
        + " model.context, give gpus.train more GPUs, or choose a smaller model.",
    )


def _cost(layout: Parallelism) -> tuple[int, ...]:
    # Under context parallelism Slime repeats linear attention on each GPU, and drops the gradient between their parts.
    repeats = layout.context > 1 and layout.sizes.linear.layers > 0
    # Experts exchange every token in every layer, which is slow between nodes. A pipeline sends it once.
    far = layout.expert > layout.gpus // layout.nodes
    return repeats, far, layout.offload, -layout.data, layout.context, -layout.expert, layout.pipeline


def _layouts(recipe: Recipe, sizes: Sizes, gpus: int, least_tokens: int) -> list[Parallelism]:
    slime, on = recipe.slime, {"training GPUs": gpus}
    widths = {"feed-forward units": math.gcd(sizes.ffn * bool(sizes.dense_layers), sizes.experts.shared_ffn)}
    widths |= {"key-value heads": sizes.kv_heads, "GPUs of a node": gpus // (recipe.cluster.train_nodes or 1)}
    tensors = divisors("tensor_parallel", slime.tensor_parallel, on | widths)
    contexts = divisors("context_parallel", slime.context_parallel, on)
    if slime.expert_parallel > 1 and not sizes.experts.count:
        raise UserError(f"slime.expert_parallel = {slime.expert_parallel}, but the model has no experts.", "Remove it.")
    experts = divisors("expert_parallel", slime.expert_parallel, on | {"experts": sizes.experts.count or 1})
    if gpus % (tensors[0] * contexts[0]):
        raise UserError(
            f"slime.tensor_parallel x slime.context_parallel = {tensors[0]} x {contexts[0]} = "
            f"{tensors[0] * contexts[0]}, which does not divide the {gpus} training GPUs.",
            "Change one of them or gpus.train, or remove them to let the plan choose.",
        )
    offloads = (False, True) if slime.optimizer_offload == "auto" else (slime.optimizer_offload,)
    # A stage spans whole nodes, and the two at the ends need a layer each.
    stages = divisors("pipeline_parallel", slime.pipeline_parallel, {"training nodes": recipe.cluster.train_nodes or 1})
    stages = [each for each in stages if (-sizes.layers % each + 1) // 2 < math.ceil(sizes.layers / each)]
    layouts = [
        Parallelism(recipe, sizes, gpus, tensor, context, expert, offload, least_tokens, pipeline)
        for tensor, context, expert, offload, pipeline in product(tensors, contexts, experts, offloads, stages)
        if not gpus % (tensor * context * pipeline) and not gpus % (expert * pipeline)
    ]
    if not layouts:
        cause = f"slime.pipeline_parallel = {slime.pipeline_parallel} leaves too few GPUs or layers for each stage."
        raise UserError(cause, "Lower it, or remove it to let the plan choose.")
    return layouts


def divisors(key: str, asked: int, counts: dict[str, int]) -> list[int]:
    """The values that slime.`key` can take: the one asked for, or else all that divide each of `counts`."""
    for what, count in counts.items():
        if asked and count % asked:
            raise UserError(
                f"slime.{key} = {asked} does not divide the {count} {what}.",
                "Change it, or remove it to let the plan choose.",
            )
    common = math.gcd(*counts.values())
    return [asked] if asked else [each for each in range(1, common + 1) if common % each == 0]
