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
        stacked = _stacked(query, values)
        bias = self._bias_for(stacked)
        output = scaled_dot_product_attention(stacked, keys.to(values.dtype), values, bias, scale=scale)
        return output.reshape(*query.shape[:-1], -1)

    def _bias_for(self, stacked: Tensor) -> Tensor:
        if self._bias is None or len(self._bias) != stacked.shape[2]:
            bias = torch.where(self.visible, 0.0, -torch.inf).to(stacked.dtype)
            self._bias = bias.repeat(stacked.shape[2] // len(bias), 1)
        return self._bias


def attend_to_part(
    query: Tensor, keys: Tensor, values: Tensor, mask: Mask | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Attention over some of a query's keys, and the log of their total weight, by which parts are merged. CPU only."""
    stacked = _stacked(query, values)
    bias = mask._bias_for(stacked) if mask else None
    output, log_weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        stacked, keys.to(values.dtype), values, attn_mask=bias, scale=scale
    )
    return output.reshape(query.shape), log_weight.reshape(*query.shape[:-1], 1)


def _stacked(query: Tensor, values: Tensor) -> Tensor:
    """Heads that share keys become more queries. That spares copying the keys, and every kernel takes it."""
    return query.reshape(1, values.shape[1], -1, query.shape[-1]).to(values.dtype)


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
