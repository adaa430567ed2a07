"""The loss of each token: PPO's clipped objective with two bounds, an importance weight, and an optional KL term.

`old` is the policy before the step's first update. By default the trainer computes it, and the gap to the sampler's
own logprobs is corrected by a truncated importance weight. With a cap of 0 the sampler's logprobs are `old`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.trainers.settings import LossSettings


def policy_loss(
    logprobs: Tensor,
    old: Tensor,
    sampled: Tensor,
    reference: Tensor | None,
    advantages: Tensor,
    lengths: Sequence[int],
    settings: LossSettings,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The losses, and figures to report for each token. `lengths` divides the tokens into segments."""
    change = logprobs - old
    if settings.ratio == "sequence":
        change = torch.cat([each.mean().expand_as(each) for each in change.split_with_sizes(lengths)])
    ratio = change.exp()
    plain = -ratio * advantages
    clipped = -ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    losses = torch.maximum(plain, clipped)
    if settings.dual_clip:
        losses = torch.where(advantages < 0, torch.minimum(losses, -settings.dual_clip * advantages), losses)
    if settings.importance_cap:
        losses = losses * (old - sampled).exp().clamp(max=settings.importance_cap)
    figures = {"clip_fraction": (clipped > plain).float()}
    if reference is not None:
        gap = reference - logprobs
        divergence = (gap.exp() - 1 - gap).clamp(-10, 10)
        losses = losses + settings.kl * divergence
        figures["kl"] = divergence.detach()
    return losses, figures
