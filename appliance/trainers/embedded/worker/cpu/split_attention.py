"""Attention in two parts on a CPU, so that a prefix which all sequences share is read only once.

The parts are merged by their log-sum-exp, which only a private operator of PyTorch returns. Without that operator the
sampler does not split its attention.
"""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from appliance.trainers.embedded.worker.attention import MaskedAttention, stack_query_heads


@cache
def is_available() -> bool:
    """Whether this PyTorch has the private operator, and takes the arguments that we give it."""
    states = torch.ones(1, 1, 2, 8)
    try:
        _attend(states, states, states, MaskedAttention(torch.ones(2, 2, dtype=torch.bool)), 1.0)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return True


def attend_with_prefix(
    query: Tensor,
    prefix_keys: Tensor,
    prefix_values: Tensor,
    clusters: Iterable[tuple[Tensor, Tensor, Tensor, MaskedAttention]],
    scale: float | None,
) -> Tensor:
    """Return the attention of `query` over a common prefix and over each cluster's own keys.

    Each cluster is its slice of `query`, its keys, its values and its mask. Keys and values must be of one size.
    """
    parts = [_attend(*cluster, scale) for cluster in clusters]
    own_output = torch.cat([output for output, _ in parts], dim=2)
    own_logsumexp = torch.cat([logsumexp for _, logsumexp in parts], dim=2)
    prefix_output, prefix_logsumexp = _attend(query, prefix_keys, prefix_values, None, scale)
    prefix_share = (prefix_logsumexp - own_logsumexp).sigmoid_()
    return own_output.lerp_(prefix_output, prefix_share.to(own_output.dtype))


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: MaskedAttention | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the attention over some of a query's keys, and the log-sum-exp of its scores."""
    stacked = stack_query_heads(query, values)
    bias = mask.bias_for(stacked) if mask else None
    output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(  # noqa: SLF001
        stacked, keys.to(values.dtype), values, attn_mask=bias, scale=scale
    )
    return output.reshape(query.shape), logsumexp.reshape(*query.shape[:-1], 1)
