"""An estimate of the learner's memory on each training GPU, for an episode of full length.

It counts what the worker's code allocates. A rehearsal measures it on the user's GPUs.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from appliance.trainers.embedded.worker.settings import GPU_CHUNK_TOKENS
from appliance.trainers.model.sizes import ModelSizes

# The GPU tests load this file where only the trainer's packages are installed.
if TYPE_CHECKING:
    from appliance.recipe.train_table import TrainConfig

GIB = 1 << 30
_RUNTIME_GIB = 2.0
_NCCL_GIB = 1.0
_QUANTIZED_BYTES = {"nf4": 0.52, "int8": 1.0, "fp8": 1.0}
_HEAD_BYTES = 10
"""For each weight of a trained head: a copy in bfloat16, and two gradients on their way to being added."""
_MASK_BYTES = 5
"""For each pair of tokens in a pass with branches: the mask, and two copies of it as a bias on the scores."""
_GATHERED_LAYERS = 3
"""FSDP holds the layer at work, the next one, and the buffer that this arrives in."""
_MAMBA_COPIES = 14
"""Without its own kernels, Mamba's scan holds about so many float32 tensors of heads x state size for each token."""


@dataclass(frozen=True, kw_only=True)
class LearnerMemory:
    """The memory of one of `ranks` learners."""

    sizes: ModelSizes
    train: "TrainConfig"
    context: int
    ranks: int
    number_bytes: int
    """2 where the GPU computes in bfloat16, and otherwise 4."""
    shares_prefixes: bool

    @property
    def terms(self) -> dict[str, float]:
        """The GiB on each training GPU, for each thing that takes memory."""
        terms = self._weights() | self._activations()
        if self.ranks > 1:
            terms["the weights that FSDP gathers"] = self._gathered_bytes()
        elif not self.train.lora_rank:
            terms["copies of the head and its gradient"] = _HEAD_BYTES * self.sizes.vocabulary * self.sizes.hidden
        runtime = _RUNTIME_GIB + (_NCCL_GIB if self.ranks > 1 else 0)
        return {what: size / GIB for what, size in terms.items()} | {"CUDA, and a slice of logits": runtime}

    @property
    def weights_gib(self) -> float:
        return sum(self._weights().values()) / GIB

    @property
    def host_gib(self) -> float:
        """The most that passes through host memory: the whole model as it loads, or a checkpoint's moments."""
        return (self.number_bytes if self.train.lora_rank else 8) * self.sizes.parameters / GIB

    @property
    def _quantized(self) -> int:
        return self.sizes.linear_parameters if self.train.quantize != "none" else 0

    def _weights(self) -> dict[str, float]:
        train = self.train
        parameters = self.sizes.parameters
        trained_bytes = 10 if train.optimizer == "adamw_8bit" else 16
        if not train.lora_rank:
            # The KL term needs a float32 copy as its reference.
            each = trained_bytes + (4 if train.kl else 0)
            return {f"weights, gradients and optimizer, at {each} bytes each": each * parameters / self.ranks}
        terms = {"frozen weights": self.number_bytes * (parameters - self._quantized) / self.ranks}
        if self._quantized:
            terms[f"frozen linear layers, in {train.quantize}"] = _QUANTIZED_BYTES[train.quantize] * self._quantized
        adapter = self.sizes.adapter_parameters(train.lora_rank)
        return terms | {"the adapter, its gradients and its optimizer": trained_bytes * adapter / self.ranks}

    def _gathered_bytes(self) -> float:
        sizes = self.sizes
        in_layers = sizes.parameters - sizes.embedding_parameters - sizes.expert_parameters - self._quantized
        largest_layer = in_layers / sizes.layers + sizes.expert_parameters / max(1, sum(sizes.experts.layers))
        # Trained weights are in float32, and each has a whole gradient until that is reduced.
        each = self.number_bytes if self.train.lora_rank else 8
        return each * (sizes.embedding_parameters + _GATHERED_LAYERS * largest_layer)

    def _activations(self) -> dict[str, float]:
        sizes = self.sizes
        number = self.number_bytes
        # Trained embeddings keep the residual stream in float32.
        stream_bytes = number if self.train.lora_rank else 4
        tokens = min(self.context, GPU_CHUNK_TOKENS) if self.shares_prefixes else self.context
        terms: dict[str, float] = {
            "each layer's input": stream_bytes * sizes.layers * sizes.hidden * self.context,
            f"one layer's activations, for {tokens:,} tokens": self._layer_bytes() * tokens,
        }
        if self.shares_prefixes:
            # The passes above the one at work hold their keys and values, with their gradients.
            above = 2 * (stream_bytes + number) * sizes.attention_layers * sizes.kv_heads * sizes.head_size
            # The layer at work holds the same for each of its heads.
            at_work = 4 * number * sizes.heads * sizes.head_size + _MASK_BYTES * tokens
            terms["keys and values of shared prefixes"] = above * (self.context - tokens) + at_work * self.context
        return terms

    @property
    def _ffn_width(self) -> int:
        """The width of the widest feed-forward block. Each of a token's experts also gets copies of its state."""
        sizes = self.sizes
        experts = sizes.experts
        with_experts = experts.active * (experts.ffn + sizes.hidden // 2) + experts.shared_ffn
        return max(sizes.ffn if sizes.dense_layers else 0, with_experts)

    def _layer_bytes(self) -> int:
        """One token's activations in the widest layer, with their gradients and the copies that LoRA makes."""
        sizes = self.sizes
        linear = sizes.linear
        number = self.number_bytes
        stream = 16 * number * sizes.hidden
        ffn = 8 * number * self._ffn_width
        attention = 8 * number * sizes.qkv_width
        if linear.is_mamba:
            # Such a layer has only one of these blocks.
            return stream + max(ffn, attention, 4 * _MAMBA_COPIES * linear.value_heads * linear.key_size)
        return stream + ffn + max(attention, 2 * number * (2 * linear.channels + 10 * linear.values))
