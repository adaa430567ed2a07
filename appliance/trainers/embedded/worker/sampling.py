"""From logits to tokens. As in SGLang, logprobs are scaled by the temperature, and know nothing of top_p and top_k."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A CPU is quickest with what its cache holds.
_CPU_LOGITS_AT_ONCE, _GPU_LOGITS_AT_ONCE = 1 << 19, 1 << 24


@dataclass(frozen=True)
class Ahead:
    """The rows of logits for a sequence's next tokens. A later row counts only if all before it were guessed."""

    rows: list[int]
    guesses: list[int]


def draw(
    logits: Tensor, rows: Sequence[int], random: torch.Generator, temperature: float, top_p: float, top_k: int
) -> list[tuple[int, float]]:
    """A token and its logprob for each of `rows`. A row that is named twice is drawn from twice."""
    counts, drawn = Counter(rows), {}
    distinct = list(counts)
    size = max(1, (_CPU_LOGITS_AT_ONCE if logits.is_cpu else _GPU_LOGITS_AT_ONCE) // logits.shape[-1])
    for start in range(0, len(distinct), size):
        here = distinct[start : start + size]
        logprobs = logits[here].float().div_(temperature or 1.0).log_softmax(-1)
        if logprobs[:, 0].isnan().any():
            raise FloatingPointError("The model's logits are not finite.")
        count = max(counts[row] for row in here)
        if temperature:
            tokens = _sampled(_likeliest(logprobs.exp(), top_p, top_k), count, random)
        else:
            tokens = logprobs.argmax(-1, keepdim=True).expand(-1, count)
        for row, picks, values in zip(here, tokens.tolist(), logprobs.gather(-1, tokens).tolist(), strict=True):
            drawn[row] = zip(picks, values, strict=True)
    return [next(drawn[row]) for row in rows]


def _likeliest(weights: Tensor, top_p: float, top_k: int) -> Tensor:
    if top_p >= 1 and top_k <= 0:
        return weights
    ordered, order = weights.sort(descending=True)
    beyond = ordered.cumsum(-1) - ordered > top_p
    if top_k > 0:
        beyond[:, top_k:] = True
    return weights.scatter_(-1, order, ordered.masked_fill_(beyond, 0))


def _sampled(weights: Tensor, count: int, random: torch.Generator) -> Tensor:
    """One uniform number for each token, where torch.multinomial would draw one for each entry of the vocabulary."""
    totals = weights.cumsum(-1, dtype=torch.float64)
    points = torch.rand(len(totals), count, generator=random, dtype=torch.float64, device=weights.device)
    return torch.searchsorted(totals, points * totals[:, -1:], right=True).clamp(max=totals.shape[-1] - 1)
