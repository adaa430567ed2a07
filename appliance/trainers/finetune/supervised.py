"""Supervised fine-tuning: transformers' training loop, around a step that computes each shared prefix once."""

from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from transformers import Trainer, TrainingArguments

from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.cpu.linear import speed_up_frozen_linears
from appliance.trainers.embedded.worker.learner import lora_config
from appliance.trainers.embedded.worker.logprobs import Scorer
from appliance.trainers.finetune.job import NOTE
from appliance.trainers.protocol import TrainSample


class SupervisedTrainer(Trainer):
    """The loss is the mean, over the batch's learnt tokens, of their negative logprobs."""

    def __init__(self, model: Any, arguments: TrainingArguments, rows: Any, lora_rank: int, bfloat16: bool) -> None:
        longest = max(len(each["tokens"]) for row in rows for each in row["examples"])
        self._scorer = Scorer(model, longest, bfloat16=bfloat16)
        if self._scorer.fallback_reason:
            print(
                f"\n{NOTE}This model can share no prefixes, and is slower: {self._scorer.fallback_reason}.", flush=True
            )
        trained = get_peft_model(model, lora_config(model, lora_rank)) if lora_rank else model
        if not bfloat16:
            speed_up_frozen_linears(model)
        super().__init__(trained, arguments, data_collator=_batch, train_dataset=rows)

    def training_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        segments = [
            TrainSample(0, number, 1.0, each["tokens"], each["mask"], [0.0] * len(each["mask"]))
            for number, each in enumerate(inputs["examples"])
        ]
        packs = self._scorer.packs(segments)
        learnt = sum(len(pack.targets) for pack in packs)
        with cores.working("optimizer"):
            scores = [self._scorer.score(pack, lambda _, logprobs: -logprobs.sum() / learnt) for pack in packs]
        return -torch.cat([each.logprobs for each in scores]).mean()


def _batch(rows: list[Any]) -> dict[str, Any]:
    return {"examples": [example for row in rows for example in row["examples"]]}
