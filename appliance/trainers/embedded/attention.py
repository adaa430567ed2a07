"""Masked attention for tokens that lie in a tree. The sampler and the optimizer each bring their own keys."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ATTENTION = "appliance_tree"


class TreeAttention(Protocol):
    """Passed to a model's forward pass as `tree`. Tensors have the axes batch, head, token and feature."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


@dataclass
class Mask:
    """Which keys each query sees."""

    visible: Tensor
    _bias: Tensor | None = None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        heads, key_heads = query.shape[1], keys.shape[1]
        # Heads that share keys are stacked as more queries. That spares copying the keys, and every kernel takes it.
        stacked = query.reshape(1, key_heads, -1, query.shape[-1]).to(values.dtype)
        if self._bias is None or len(self._bias) != stacked.shape[2]:
            self._bias = torch.where(self.visible, 0.0, -torch.inf).to(values.dtype).repeat(heads // key_heads, 1)
        output = scaled_dot_product_attention(stacked, keys.to(values.dtype), values, self._bias, scale=scale)
        return output.reshape(1, heads, -1, output.shape[-1])


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: TreeAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if attention_mask is not None:
        raise ValueError("The model makes a mask of its own.")
    return tree(id(module), query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
