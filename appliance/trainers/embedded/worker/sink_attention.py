"""Attention with sinks, as in gpt-oss, through PyTorch's fused kernels.

A sink is a learnt score that joins each head's softmax and adds nothing to the output. transformers computes that with
all scores in memory, which takes 32 GiB a layer at 16,384 tokens. Here the sink is one more key, with a value of zero.
Each query carries its head's score in an added feature, to which only that key responds.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from appliance.trainers.embedded.worker.attention import attend_with_all_heads

SINK_ATTENTION = "appliance_sinks"
_ADDED_FEATURES = 8
"""The fused kernels take heads whose size is a multiple of this."""
_QUERIES_AT_ONCE = 1024


def _attend(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _attention_mask: None,
    *,
    scaling: float,
    sliding_window: int | None,
    s_aux: Tensor,
    **_options: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls, with the sinks as `s_aux`. The sequences have no padding."""
    query = pad(query, (0, _ADDED_FEATURES))
    query[..., -1] = s_aux[:, None] / scaling
    key = pad(key, (0, _ADDED_FEATURES, 1, 0))
    key[:, :, 0, -1] = 1
    value = pad(value, (0, _ADDED_FEATURES, 1, 0))

    outputs = []
    end = key.shape[2] - query.shape[2]
    for block in query.split(_QUERIES_AT_ONCE, dim=2):
        start, end = end, end + block.shape[2]
        if sliding_window:
            seen, visible = _window(start, end, sliding_window, query.device)
            outputs.append(attend_with_all_heads(block, key[:, :, seen], value[:, :, seen], visible, scaling))
        else:
            outputs.append(attend_with_all_heads(block, key[:, :, :end], value[:, :, :end], None, scaling))
    return torch.cat(outputs, dim=2)[..., :-_ADDED_FEATURES].transpose(1, 2), None


def _window(start: int, end: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The keys that the queries from `start` to `end` see, and which query sees which. The sink's key is number 0."""
    seen = pad(torch.arange(max(1, start - size + 1), end, device=device), (1, 0))
    distance = torch.arange(start, end, device=device)[:, None] - seen
    return seen, (seen == 0) | ((distance >= 0) & (distance < size))


AttentionInterface.register(SINK_ATTENTION, _attend)
