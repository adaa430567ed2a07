"""Drawing tokens from logits. As in SGLang, logprobs are scaled by the temperature, and ignore top_p and top_k."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A CPU is quickest with what its cache holds.
_CPU_LOGITS_AT_ONCE = 1 << 19
_GPU_LOGITS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Lookahead:
    """One sequence's part in a step of speculative decoding: its draft tokens, and the indices of its rows of logits.

    A later row counts only if the drafts before it were drawn.
    """

    rows: list[int]
    drafts: list[int]


def draw_tokens(
    logits: Tensor, rows: Sequence[int], generator: torch.Generator, temperature: float, top_p: float, top_k: int
) -> list[tuple[int, float]]:
    """Return a token and its logprob for each of `rows`. A row that is named twice is drawn from twice."""
    draws_per_row = Counter(rows)
    distinct_rows = list(draws_per_row)
    logits_at_once = _CPU_LOGITS_AT_ONCE if logits.is_cpu else _GPU_LOGITS_AT_ONCE
    slice_size = max(1, logits_at_once // logits.shape[-1])
    draws = {}
    for start in range(0, len(distinct_rows), slice_size):
        slice_rows = distinct_rows[start : start + slice_size]
        logprobs = logits[slice_rows].float().div_(temperature or 1.0).log_softmax(-1)
        if logprobs[:, 0].isnan().any():
            raise FloatingPointError("The model's logits are not finite.")
        count = max(draws_per_row[row] for row in slice_rows)
        if temperature:
            tokens = _multinomial(_truncate(logprobs.exp(), top_p, top_k), count, generator)
        else:
            tokens = logprobs.argmax(-1, keepdim=True).expand(-1, count)
        token_logprobs = logprobs.gather(-1, tokens)
        for row, row_tokens, row_logprobs in zip(slice_rows, tokens.tolist(), token_logprobs.tolist(), strict=True):
            draws[row] = zip(row_tokens, row_logprobs, strict=True)
    return [next(draws[row]) for row in rows]


def _truncate(probabilities: Tensor, top_p: float, top_k: int) -> Tensor:
    """Set to 0, in place, the probabilities that lie beyond `top_p` or `top_k`."""
    if top_p >= 1 and top_k <= 0:
        return probabilities
    descending, indices = probabilities.sort(descending=True)
    beyond = descending.cumsum(-1) - descending > top_p
    if top_k > 0:
        beyond[:, top_k:] = True
    return probabilities.scatter_(-1, indices, descending.masked_fill_(beyond, 0))


def _multinomial(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw `count` tokens a row, with one uniform number each. torch.multinomial takes one for every possible token."""
    totals = weights.cumsum(-1, dtype=torch.float64)
    points = torch.rand(len(totals), count, generator=generator, dtype=torch.float64, device=weights.device)
    return torch.searchsorted(totals, points * totals[:, -1:], right=True).clamp(max=totals.shape[-1] - 1)
