"""The weights under training, and one step of training them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from appliance.errors import InfraError
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.cpu.linear import speed_up_frozen_linears
from appliance.trainers.embedded.worker.logprobs import LogprobScorer
from appliance.trainers.embedded.worker.lora import without_adapter
from appliance.trainers.embedded.worker.loss import policy_loss
from appliance.trainers.embedded.worker.models import load_model
from appliance.trainers.embedded.worker.packing import Pack
from appliance.trainers.embedded.worker.policy import adapt, make_optimizer, trainable_weights
from appliance.trainers.embedded.worker.ranks import Ranks, whole
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from appliance.trainers.protocol import NOT_FINITE, NOT_FINITE_FIX, Command, minibatches
from appliance.trainers.turn_bands import GAP_METRICS

TokenMetrics = dict[str, Tensor]
"""For each metric, its value at each trained token."""


class Learner:
    """The policy under training, with its optimizer and, for the KL term, the reference policy."""

    def __init__(self, settings: EmbeddedSettings, ranks: Ranks | None = None) -> None:
        torch.manual_seed(settings.seed)
        self._settings = settings
        self.ranks = ranks or Ranks()
        self._device = settings.devices[self.ranks.rank]
        self.model, self.scorer = self.ranks.one_at_a_time(self._load)
        self.fallback_reason = self.scorer.fallback_reason

        # Under LoRA, the reference policy is the same model with its adapter switched off.
        self._reference_scorer = self.scorer
        if settings.loss.kl and not settings.lora_rank:
            _, self._reference_scorer = self.ranks.one_at_a_time(self._load)

        self.trainable = trainable_weights(self.model)
        self.optimizer = make_optimizer(settings.optimizer, self.trainable.values(), settings.lr, settings.adam_beta2)

    def _load(self) -> tuple[Any, LogprobScorer]:
        """Load the model on the host. It reaches the device only once it is quantised or sharded."""
        settings = self._settings
        model = load_model(settings.model, "cpu", settings.context, settings.bfloat16_base)
        scorer = LogprobScorer(
            model, settings.context, settings.loss.temperature, settings.bfloat16, self.ranks, settings.whole_segments
        )
        if settings.lora_rank:
            adapt(model, settings.lora_rank, settings.lora_layers, settings.rslora, settings.quantize, self._device)
        scorer.place(self._device)
        if settings.quantize in ("int8", "fp8"):
            # torchao keeps each layer's dequantised weight for the backward pass.
            scorer.recomputes_layers = True
        if not settings.bfloat16 and self.ranks.count == 1:
            speed_up_frozen_linears(model)
        return model, scorer

    @property
    def notes(self) -> list[str]:
        if not self.fallback_reason or self.ranks.count > 1:
            return []
        return [f"Training shares no prefixes with this model, and is slower: {self.fallback_reason}."]

    def leave_device(self) -> None:
        """Move the model to host memory, and give the GPU's back. The adapter's small optimizer state stays."""
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def return_to_device(self) -> None:
        self.model.to(self._device)

    def train(self, command: Command) -> dict[str, float]:
        """Train one step, with one optimizer update for each minibatch. Returns the step's metrics."""
        lr = self._settings.lr * self._settings.schedule.share(command.step)
        loss = 0.0
        grad_norms = []
        token_metrics: dict[str, list[Tensor]] = defaultdict(list)
        with cores.claim_share("optimizer"):
            samples_by_update = minibatches(command.segments, self._settings.updates_per_step)
            packs_by_update = [self.scorer.packs(samples) for samples in samples_by_update]
            updates = len(packs_by_update)
            old_logprobs = self._old_logprobs(packs_by_update)
            for update, packs in enumerate(packs_by_update):
                results = self.backward(
                    packs,
                    old_logprobs,
                    denominator=command.denominator / updates,
                    sum_tokens=command.sum_tokens,
                    is_first_update=update == 0,
                )
                for pack_loss, pack_metrics in self.ranks.gather(results):
                    loss += pack_loss / updates
                    for name, values in pack_metrics.items():
                        token_metrics[name].append(values)
                grad_norms.append(self._optimizer_step(loss, lr))

        own_packs = [pack for packs in packs_by_update for pack in packs if not pack.is_padding]
        metrics = {
            "loss": loss,
            "grad_norm": sum(grad_norms) / len(grad_norms),
            "lr": self.optimizer.param_groups[0]["lr"],
            "updates": updates,
            "trained_tokens": sum(self.ranks.gather([len(pack.targets) for pack in own_packs])),
            "computed_tokens": sum(self.ranks.gather([pack.size for pack in own_packs])),
        }
        if self._device != "cpu":
            metrics["peak_gpu_gib"] = max(self.ranks.gather([torch.cuda.max_memory_reserved(self._device) / 2**30]))
        return metrics | {name: float(torch.cat(values).mean()) for name, values in token_metrics.items()}

    def _old_logprobs(self, packs_by_update: Sequence[Sequence[Pack]]) -> dict[Pack, Tensor]:
        """Compute the logprobs that the later updates need from the weights as they are before the first.

        The first update gets its own from the pass that computes its gradient. Without an importance weight the
        rollout logprobs serve as the old ones, so nothing is computed.
        """
        if not self._settings.loss.importance_cap:
            return {}
        return {pack: self.scorer.score(pack).logprobs for packs in packs_by_update[1:] for pack in packs}

    def backward(
        self,
        packs: Sequence[Pack],
        old_logprobs: Mapping[Pack, Tensor],
        denominator: float,
        sum_tokens: bool = False,
        is_first_update: bool = True,
    ) -> list[tuple[float, TokenMetrics]]:
        """Add the packs' gradients to the weights, and return each pack's loss and metrics.

        The loss is each episode's mean over its tokens, or with `sum_tokens` its sum, divided by `denominator`.
        """
        results = []
        for pack in packs:
            # FSDP averages the ranks' gradients, and we want their sum.
            divisor = math.inf if pack.is_padding else denominator / self.ranks.count
            loss, metrics = self._backward_pack(pack, old_logprobs.get(pack), divisor, sum_tokens, is_first_update)
            if not pack.is_padding:
                results.append((loss / self.ranks.count, {name: values.cpu() for name, values in metrics.items()}))
        return results

    def _backward_pack(
        self, pack: Pack, stored_logprobs: Tensor | None, denominator: float, sum_tokens: bool, is_first_update: bool
    ) -> tuple[float, TokenMetrics]:
        settings = self._settings.loss
        device = self._device
        rollout_logprobs = torch.tensor(pack.rollout_logprobs, dtype=torch.float32, device=device)
        advantages = torch.tensor(pack.advantages, dtype=torch.float32, device=device)
        token_weights = torch.tensor(pack.token_weights, dtype=torch.float32, device=device)
        reference_logprobs = self._reference_logprobs(pack) if settings.kl else None

        def loss_and_metrics(indices: Tensor, logprobs: Tensor) -> tuple[Tensor, TokenMetrics]:
            """`logprobs` are those of the pack's trained tokens at `indices`."""
            # The trainer's own logprobs from before the step's first update, where it has them.
            trainer_logprobs = None
            if is_first_update:
                trainer_logprobs = logprobs.detach()
            elif stored_logprobs is not None:
                trainer_logprobs = stored_logprobs[indices]

            if settings.importance_cap and trainer_logprobs is not None:
                old_logprobs = trainer_logprobs
            else:
                old_logprobs = rollout_logprobs[indices]

            losses, metrics = policy_loss(
                logprobs=logprobs,
                old_logprobs=old_logprobs,
                rollout_logprobs=rollout_logprobs[indices],
                reference_logprobs=None if reference_logprobs is None else reference_logprobs[indices],
                advantages=advantages[indices],
                segment_lengths=pack.segment_lengths,
                settings=settings,
            )
            if trainer_logprobs is not None:
                metrics["logprob_gap"] = (trainer_logprobs - rollout_logprobs[indices]).abs()
            if not sum_tokens:
                losses = losses * token_weights[indices]
            return losses.sum() / denominator, metrics

        all_indices = torch.arange(len(rollout_logprobs), device=device)
        if settings.ratio == "sequence" and not pack.is_one_pass:
            # A sequence's ratio spans chunks, so a pass of its own finds the loss's slope at each token.
            all_logprobs = self.scorer.score(pack).logprobs.requires_grad_()
            whole_loss, _ = loss_and_metrics(all_indices, all_logprobs)
            (slopes,) = torch.autograd.grad(whole_loss, all_logprobs)
            scores = self.scorer.score(pack, lambda indices, logprobs: (slopes[indices] * logprobs).sum())
        else:
            scores = self.scorer.score(pack, lambda indices, logprobs: loss_and_metrics(indices, logprobs)[0])
        loss, metrics = loss_and_metrics(all_indices, scores.logprobs)
        if "logprob_gap" in metrics:
            metrics |= _gaps_by_turn(metrics["logprob_gap"], pack.bands)
        return loss.item(), metrics | {"entropy": scores.entropy}

    def _reference_logprobs(self, pack: Pack) -> Tensor:
        with without_adapter(self.model):
            return self._reference_scorer.score(pack).logprobs

    def _optimizer_step(self, loss: float, lr: float) -> float:
        """Update the weights, unless the loss or the gradient is not finite. Returns the norm before clipping."""
        grad_norm = whole(nn.utils.clip_grad_norm_(self.trainable.values(), self._settings.max_grad_norm))
        if not (math.isfinite(loss) and grad_norm.isfinite()):
            raise InfraError(NOT_FINITE, NOT_FINITE_FIX)
        self.optimizer.param_groups[0]["lr"] = lr
        if decay := lr * self._settings.weight_decay:
            for weight in self.trainable.values():
                # As in Megatron, biases and the scales of norms do not decay.
                if weight.ndim > 1:
                    weight.data.mul_(1 - decay)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(grad_norm)


def _gaps_by_turn(gaps: Tensor, bands: Sequence[int]) -> TokenMetrics:
    """Divide the tokens' gaps among the metrics of their bands of turns."""
    band_of_token = torch.tensor(bands, device=gaps.device)
    return {name: gaps[band_of_token == band] for band, name in enumerate(GAP_METRICS, 1) if band in bands}
