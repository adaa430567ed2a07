"""Masked attention for tokens that lie in a tree. The sampler and the optimizer each bring their own keys."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from appliance.trainers.embedded.worker.cpu import onednn_attention

ATTENTION = "appliance_tree"


class TreeAttention(Protocol):
    """The attention of one forward pass, given to the model as `tree`. Axes are batch, head, token and feature."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


@dataclass
class MaskedAttention:
    """Attention under a boolean mask, which says which keys each query sees. It keeps the mask's bias for reuse."""

    visible: Tensor
    _bias: Tensor | None = None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        stacked = stack_query_heads(query, values)
        bias = self.bias_for(stacked)
        keys = keys.to(values.dtype)
        if onednn_attention.is_quicker(stacked, keys):
            output = onednn_attention.attend(stacked, keys, values, bias, scale)
        else:
            output = scaled_dot_product_attention(stacked, keys, values, bias, scale=scale)
        return output.reshape(*query.shape[:-1], -1)

    def bias_for(self, stacked: Tensor) -> Tensor:
        """Return the mask as a bias on the attention scores, with a row for each of the stacked queries."""
        if self._bias is None or len(self._bias) != stacked.shape[2]:
            bias = torch.where(self.visible, 0.0, -torch.inf).to(stacked.dtype)
            self._bias = bias.repeat(stacked.shape[2] // len(bias), 1)
        return self._bias


def attend_with_all_heads(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float | None
) -> Tensor:
    """Attention for many queries on a GPU. Each head gets a copy of its keys, so that one mask serves them all.

    Without a mask, the queries are the last tokens of one sequence, and FlashAttention can take them.
    """
    copies = query.shape[1] // keys.shape[1]
    keys = keys.to(values.dtype).repeat_interleave(copies, dim=1)
    values = values.repeat_interleave(copies, dim=1)
    mask = causal_lower_right(query.shape[2], keys.shape[2]) if visible is None else visible
    return scaled_dot_product_attention(query.to(values.dtype), keys, values, mask, scale=scale)


def stack_query_heads(query: Tensor, values: Tensor) -> Tensor:
    """Turn the heads that share keys into more queries. That spares copying the keys, and every kernel takes it."""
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
    """The attention function that transformers calls. It hands over to `tree`, if the forward pass has one."""
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if attention_mask is not None:
        raise ValueError("The model makes a mask of its own.")
    output = tree(id(module), query, key, value, options.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
