"""The weights under training, and one step of training them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from appliance.errors import InfraError
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.cpu.linear import speed_up_frozen_linears
from appliance.trainers.embedded.worker.logprobs import Scorer
from appliance.trainers.embedded.worker.loss import policy_loss
from appliance.trainers.embedded.worker.models import is_bfloat16, load_model, to_bfloat16
from appliance.trainers.embedded.worker.packing import Pack
from appliance.trainers.protocol import NOT_FINITE, NOT_FINITE_FIX, Command, minibatches
from appliance.trainers.settings import EmbeddedSettings


class Learner:
    def __init__(self, settings: EmbeddedSettings) -> None:
        torch.manual_seed(settings.seed)
        self._settings = settings
        self.model = load_model(settings.model, settings.device)
        self.scorer = self._scorer_of(self.model)
        self.fallback_reason = self.scorer.fallback_reason
        # Weights that are trained stay in float32, where a small update is not rounded away.
        if (rank := settings.lora_rank) and settings.bfloat16 and is_bfloat16(self.model):
            to_bfloat16(self.model)
        self._adapted: Any = None
        if rank:
            self._adapted = get_peft_model(self.model, lora_config(self.model, rank, settings.lora_layers)).eval()
        needs_copy = settings.loss.kl and not self._adapted
        self._reference = self._scorer_of(load_model(settings.model, settings.device)) if needs_copy else self.scorer
        if not settings.bfloat16:
            speed_up_frozen_linears(self.model)
        self.trainable = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.trainable.values(), lr=settings.lr, betas=(0.9, settings.adam_beta2), weight_decay=0.0, fused=True
        )

    def train(self, order: Command) -> dict[str, float]:
        rate = self._settings.lr * self._settings.schedule.share(order.step)
        per_token: dict[str, list[Tensor]] = defaultdict(list)
        loss, norms = 0.0, []
        with cores.working("optimizer"):
            batches = minibatches(order.segments, self._settings.updates_per_step)
            parts = [self.scorer.packs(segments) for segments in batches]
            # For the first part, the pass that computes the gradient gives `old` too.
            recomputed = parts[1:] if self._settings.loss.importance_cap else []
            old = {pack: self.scorer.score(pack).logprobs for part in recomputed for pack in part}
            for index, part in enumerate(parts):
                denominator = order.denominator / len(parts)
                for share, figures in self.backward(part, old, denominator, order.sum_tokens, before_update=not index):
                    loss += share / len(parts)
                    for name, values in figures.items():
                        per_token[name].append(values)
                norms.append(self._update(loss, rate))
        return {
            "loss": loss,
            "grad_norm": sum(norms) / len(norms),
            "lr": self.optimizer.param_groups[0]["lr"],
            "updates": len(parts),
            "trained_tokens": sum(len(pack.targets) for part in parts for pack in part),
            "computed_tokens": sum(pack.size for part in parts for pack in part),
        } | {name: float(torch.cat(values).mean()) for name, values in per_token.items()}

    def backward(
        self,
        part: Sequence[Pack],
        old: Mapping[Pack, Tensor],
        denominator: float,
        sum_tokens: bool = False,
        before_update: bool = True,
    ) -> list[tuple[float, dict[str, Tensor]]]:
        """Add the packs' gradients. The loss is each episode's mean or sum over its tokens, over `denominator`."""
        return [self._backward(pack, old.get(pack), denominator, sum_tokens, before_update) for pack in part]

    def _backward(
        self, pack: Pack, old: Tensor | None, denominator: float, sum_tokens: bool, before_update: bool
    ) -> tuple[float, dict[str, Tensor]]:
        settings = self._settings.loss
        lists = [pack.sampled_logprobs, pack.advantages, pack.weights]
        sampled, advantages, weights = torch.tensor(lists, device=self._settings.device)
        everywhere = torch.arange(len(sampled), device=sampled.device)
        reference = self._reference_logprobs(pack) if settings.kl else None

        def loss_and_figures(places: Tensor, logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            before = logprobs.detach() if before_update else None if old is None else old[places]
            losses, figures = policy_loss(
                logprobs,
                before if before is not None and settings.importance_cap else sampled[places],
                sampled[places],
                None if reference is None else reference[places],
                advantages[places],
                pack.lengths,
                settings,
            )
            if before is not None:
                figures["logprob_gap"] = (before - sampled[places]).abs()
            return (losses if sum_tokens else losses * weights[places]).sum() / denominator, figures

        if settings.ratio == "sequence" and not pack.is_one_pass:
            # A sequence's ratio spans chunks, so a pass of its own finds the loss's slope at each token.
            whole = self.scorer.score(pack).logprobs.requires_grad_()
            (slopes,) = torch.autograd.grad(loss_and_figures(everywhere, whole)[0], whole)
            scores = self.scorer.score(pack, lambda places, logprobs: (slopes[places] * logprobs).sum())
        else:
            scores = self.scorer.score(pack, lambda places, logprobs: loss_and_figures(places, logprobs)[0])
        loss, figures = loss_and_figures(everywhere, scores.logprobs)
        return loss.item(), figures | {"entropy": scores.entropy}

    def _reference_logprobs(self, pack: Pack) -> Tensor:
        with self._adapted.disable_adapter() if self._adapted else nullcontext():
            return self._reference.score(pack).logprobs

    def _scorer_of(self, model: Any) -> Scorer:
        settings = self._settings
        return Scorer(model, settings.context, settings.loss.temperature, settings.bfloat16)

    def _update(self, loss: float, rate: float) -> float:
        norm = nn.utils.clip_grad_norm_(self.trainable.values(), self._settings.max_grad_norm)
        if not (math.isfinite(loss) and norm.isfinite()):
            raise InfraError(NOT_FINITE, NOT_FINITE_FIX)
        self.optimizer.param_groups[0]["lr"] = rate
        # As in Megatron, biases and the scales of norms do not decay.
        if decay := rate * self._settings.weight_decay:
            for matrix in (each for each in self.trainable.values() if each.ndim > 1):
                matrix.data.mul_(1 - decay)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    @torch.no_grad()
    def changed_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What differs from the original model, under its own names, with LoRA merged in."""
        if not self._adapted:
            yield from ((name, each.detach()) for name, each in self.model.named_parameters(remove_duplicate=False))
        for name, module in self.model.named_modules():
            if isinstance(module, LoraLayer):
                layer: Any = module
                yield f"{name}.weight", layer.base_layer.weight + layer.get_delta_weight("default")

    def merged_weights(self) -> dict[str, Tensor]:
        weights = self.model.state_dict().items()
        plain = {name.replace(".base_layer.", "."): each for name, each in weights if ".lora_" not in name}
        merged = itertools.chain(plain.items(), self.changed_weights())
        return {name: each.cpu().float() if each.dtype == torch.bfloat16 else each for name, each in merged}


def lora_config(model: Any, rank: int, last_layers: int = 0) -> LoraConfig:
    """For every linear layer of `model` but its head, or for those in so many of its last decoder layers."""
    head = model.get_output_embeddings()
    layers = {
        name: each for name, each in model.named_modules() if type(each) in (nn.Linear, Conv1D) and each is not head
    }
    if "mamba" in model.config.model_type:
        # Mamba's kernels read the other weights directly, past any adapter.
        layers = {name: each for name, each in layers.items() if name.endswith("in_proj")}
    if last_layers:
        chosen = sorted(set(map(layer_number, layers)))[-last_layers:]
        layers = {name: each for name, each in layers.items() if layer_number(name) in chosen}
    transposed = any(isinstance(each, Conv1D) for each in layers.values())
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(layers), fan_in_fan_out=transposed)


def layer_number(name: str) -> int:
    """The decoder layer that a module or a weight lies in, or -1."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), -1)
