"""Attention written out as oneDNN's matrix products. On AMD's Zen 5 it takes half the time of PyTorch's kernel.

Axes are batch, head, token and feature, with a batch of one. The backward pass computes the scores again, so no more
than one head's are ever in memory.
"""

from typing import Any

import torch
from torch import Tensor

from appliance.trainers.embedded.worker.cpu import onednn

_MIN_QUERIES = 128
"""With few queries, it is no quicker than PyTorch's kernel."""
_MAX_SCORES = 1 << 22
"""A head with more scores is left to PyTorch's kernel, which never holds them all."""


def is_quicker(query: Tensor, keys: Tensor) -> bool:
    """Whether attention of these sizes is quicker here than in PyTorch's kernel."""
    queries = query.shape[2]
    is_in_range = queries >= _MIN_QUERIES and queries * keys.shape[2] <= _MAX_SCORES
    # On Zen 3, which lacks AVX-512, it is the slower one.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return query.is_cpu and query.dtype == torch.float32 and is_in_range and has_avx512 and onednn.is_used()


def attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """Return the attention's output. `bias` is added to each head's scores."""
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    output: Tensor = _Attention.apply(scaled, keys, values, bias)  # type: ignore[no-untyped-call]
    return output


class _Attention(torch.autograd.Function):
    """Attention for queries that are scaled already."""

    @staticmethod
    def forward(context: Any, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(query, keys, values, bias)
        outputs = [
            onednn.linear(_weights(head_query, head_keys, bias), head_values.t())
            for head_query, head_keys, head_values in _heads(query, keys, values)
        ]
        return _join_heads(outputs)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, keys, values, bias = context.saved_tensors
        grad_query = []
        grad_keys = []
        grad_values = []
        for head_query, head_keys, head_values, head_grad in _heads(query, keys, values, grad_output):
            weights = _weights(head_query, head_keys, bias)
            grad_values.append(onednn.linear(head_grad.t().contiguous(), weights.t()).t())
            grad_scores = onednn.linear(head_grad, head_values).mul_(weights)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            grad_query.append(onednn.linear(grad_scores, head_keys.t()))
            grad_keys.append(onednn.linear(head_query.t().contiguous(), grad_scores.t()).t())
        return _join_heads(grad_query), _join_heads(grad_keys), _join_heads(grad_values), None


def _weights(query: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    return onednn.linear(query, keys).add_(bias).softmax(-1)


def _heads(*states: Tensor) -> list[tuple[Tensor, ...]]:
    """Return, for each head, its matrix in each of `states`."""
    return list(zip(*(each[0].contiguous() for each in states), strict=True))


def _join_heads(heads: list[Tensor]) -> Tensor:
    return torch.stack(heads)[None]
