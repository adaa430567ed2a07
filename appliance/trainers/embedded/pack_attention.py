"""Attention over a pack on a CPU, where a masked token costs as much as any other.

A pack's nodes are in depth-first order, so a run of them sees little beyond itself but one line of ancestors. Each run
gets only the keys that it sees, and the cost grows with the pack's depth and not with its size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from appliance.trainers.embedded.trie import Trie

ATTENTION = "appliance_pack"
_RUN_NODES = 64


@dataclass(frozen=True)
class Runs:
    seen: Tensor
    """The nodes that the first run sees, then those of the second, and so on."""
    masks: list[Tensor]
    """For each run, its nodes by those that it sees."""


def runs_of(trie: Trie, dtype: torch.dtype) -> Runs:
    visible = torch.from_numpy(trie.visibility(0, len(trie))).tensor_split(-(-len(trie) // _RUN_NODES))
    seen = [rows.any(0).nonzero()[:, 0] for rows in visible]
    masks = [torch.where(rows[:, nodes], 0.0, -torch.inf).to(dtype) for rows, nodes in zip(visible, seen, strict=True)]
    return Runs(torch.cat(seen), masks)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    runs: Runs | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if runs is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if attention_mask is not None:
        raise ValueError("The model makes a mask of its own.")
    rows, columns = ([each.shape[axis] for each in runs.masks] for axis in (0, 1))
    keys, values = (each.index_select(2, runs.seen).split_with_sizes(columns, 2) for each in (key, value))
    outputs = [
        scaled_dot_product_attention(*run, scale=options.get("scaling"), enable_gqa=True).transpose(1, 2)
        for run in zip(query.split_with_sizes(rows, 2), keys, values, runs.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(ATTENTION, _attend)
