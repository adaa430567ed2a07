"""The losses of fine-tuning, on the embedded trainer's learner."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from appliance.errors import InfraError
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.logprobs import LogprobScorer
from appliance.trainers.embedded.worker.packing import Pack, pack_segments, padding_pack
from appliance.trainers.embedded.worker.ranks import Ranks
from appliance.trainers.embedded.worker.settings import EmbeddedSettings, LossSettings
from appliance.trainers.finetune.job import FinetuneJob
from appliance.trainers.finetune.qat import round_in_forward
from appliance.trainers.protocol import NOT_FINITE, TrainSample

Example = dict[str, list[int]]
"""`tokens`, and a `mask` that is 1 on those to train on."""
Row = Sequence[Example]
"""One example, or for DPO the chosen and the rejected one."""


class Tuner(Learner):
    """A model under fine-tuning. Every rank is given the same rows, and computes its share of them."""

    def __init__(self, job: FinetuneJob, ranks: Ranks) -> None:
        self._method = job.method
        self.settings = _learner_settings(job)
        super().__init__(self.settings, ranks)

    def _load(self) -> tuple[Any, LogprobScorer]:
        model, scorer = super()._load()
        if self._method.qat != "none":
            round_in_forward(model, self._method.qat, self.settings.bfloat16)
        return model, scorer

    def step(self, rows: Sequence[Row], lr: float) -> float:
        """Make one optimizer update, and return the rows' loss from before it."""
        loss = self.loss(rows, with_gradient=True)
        try:
            self._optimizer_step(loss, lr)
        except InfraError as error:
            raise InfraError(NOT_FINITE, "Lower --lr.") from error
        return loss

    def loss(self, rows: Sequence[Row], with_gradient: bool = False) -> float:
        """Return the mean loss of the rows' terms. `with_gradient` also adds its gradient to the weights."""
        terms = self.count_terms(rows)
        # FSDP averages the ranks' gradients, and we want their sum.
        scale = self.ranks.count / terms if with_gradient else None
        own_losses = self._preference_losses if self._method.name == "dpo" else self._token_losses
        with cores.claim_share("optimizer"):
            return sum(self.ranks.gather(own_losses(rows, scale))) / terms

    def count_terms(self, rows: Sequence[Row]) -> int:
        """Count what the loss is a mean over: pairs for DPO, and otherwise trained tokens."""
        if self._method.name == "dpo":
            return len(rows)
        return sum(sum(example["mask"][1:]) for (example,) in rows)

    def _token_losses(self, rows: Sequence[Row], scale: float | None) -> list[float]:
        """Return the negative logprob of each of this rank's packs."""
        losses = []
        for pack in self.scorer.packs([_segment(example, sign=1.0) for (example,) in rows]):
            logprob = self._signed_logprob(pack, slope=None if scale is None else -scale)
            losses.append(-logprob)
        return losses

    def _preference_losses(self, rows: Sequence[Row], scale: float | None) -> list[float]:
        """Return DPO's loss for each of this rank's pairs.

        A pair's loss spans several passes, so its slope is found first, and a further pass takes the gradient.
        """
        beta = self._method.beta
        losses = []
        for pair in self.ranks.share(rows, lambda row: sum(len(example["tokens"]) for example in row)):
            packs = self._pair_packs(pair) if pair else [padding_pack(), padding_pack()]
            margin = sum(self._signed_logprob(pack) for pack in packs)
            reference_margin = sum(_signed_sum(pack, self._reference_logprobs(pack)) for pack in packs)
            logit = torch.tensor(beta * (margin - reference_margin))
            if scale is not None:
                for pack in packs:
                    self._signed_logprob(pack, slope=-scale * beta * float(torch.sigmoid(-logit)))
            if pair:
                losses.append(-float(logsigmoid(logit)))
        return losses

    def _pair_packs(self, pair: Row) -> list[Pack]:
        """Return one pack with the prompt shared, or else one for each side."""
        chosen, rejected = pair
        chunk_nodes = 0 if self.fallback_reason else self.scorer.chunk_nodes
        return pack_segments([_segment(chosen, sign=1.0), _segment(rejected, sign=-1.0)], chunk_nodes)

    def _signed_logprob(self, pack: Pack, slope: float | None = None) -> float:
        """Return the sum of the pack's logprobs, each with its sign. With a `slope`, add that much of its gradient."""
        if slope is None:
            return _signed_sum(pack, self.scorer.score(pack).logprobs)
        slopes = slope * torch.tensor(pack.advantages, device=self._device)
        scores = self.scorer.score(pack, lambda indices, logprobs: (slopes[indices] * logprobs).sum())
        return _signed_sum(pack, scores.logprobs)


def _segment(example: Example, sign: float) -> TrainSample:
    """An example as the scorer takes it. The advantage carries its sign, which is 0 in a pack that is only padding."""
    mask = example["mask"]
    return TrainSample(
        group=0, episode=0, advantage=sign, tokens=example["tokens"], loss_mask=mask, logprobs=[0.0] * len(mask)
    )


def _signed_sum(pack: Pack, logprobs: Tensor) -> float:
    return float(logprobs.cpu().double() @ torch.tensor(pack.advantages, dtype=torch.float64))


def _learner_settings(job: FinetuneJob) -> EmbeddedSettings:
    method = job.method
    return EmbeddedSettings(
        model=job.model,
        folder=job.work,
        sockets="",
        devices=job.devices,
        context=job.longest,
        seed=method.seed,
        lr=method.lr,
        lora_rank=method.lora_rank,
        keep_checkpoints=1,
        # DPO's beta weights a KL term too, for which the learner keeps a reference model.
        loss=LossSettings(kl=method.beta),
        adam_beta2=0.999,
        bfloat16=job.bfloat16,
        whole_segments=job.whole_segments,
        rslora=method.rslora,
        quantize=method.quantize,
        optimizer=method.optimizer,
    )
