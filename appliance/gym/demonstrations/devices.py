"""Chooses the GPUs of a fine-tune, and whether it shares prefixes, by the learner's estimate of its memory."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from appliance.errors import UserError
from appliance.machine.detect import Machine
from appliance.recipe.machine_tables import GpusConfig
from appliance.recipe.schema import ModelConfig, Recipe
from appliance.recipe.train_table import TrainConfig
from appliance.trainers.embedded.plan.engines import OWN
from appliance.trainers.embedded.plan.layout import EmbeddedLayout
from appliance.trainers.embedded.plan.search import learner_layouts
from appliance.trainers.embedded.plan.workload import Workload
from appliance.trainers.finetune.job import Method
from appliance.trainers.model.config import HubConfig

_CONTEXT_STEP = 256


@dataclass(frozen=True, kw_only=True)
class _Finetune:
    """What decides the memory of a fine-tune. `longest` is the tokens of its longest row."""

    machine: Machine
    config: HubConfig
    method: Method
    longest: int
    wanted_gpus: int

    @property
    def workload(self) -> Workload:
        method = self.method
        settings = {"quantize": method.quantize, "optimizer": method.optimizer}
        # DPO keeps a reference model, as the KL term does.
        train = TrainConfig().model_copy(update={"lora_rank": method.lora_rank, "kl": method.beta, **settings})
        model = ModelConfig.model_construct(name="", context=self.longest)
        gpus = GpusConfig.model_construct(train=self.wanted_gpus)
        return Workload(Recipe.model_construct(model=model, train=train, gpus=gpus), self.machine, self.config)

    def layouts(self) -> Iterator[EmbeddedLayout]:
        """Yield the layouts in order of preference: one GPU, with shared prefixes or without, and then all GPUs."""
        workload = self.workload
        can_shard = self.method.optimizer == "adamw"
        counts = [self.wanted_gpus] if self.wanted_gpus else sorted({1, len(workload.gpus) if can_shard else 1})
        for count in counts:
            yield from learner_layouts(workload, OWN, tuple(workload.gpus[:count]))

    def best_layout(self) -> EmbeddedLayout | None:
        """The first layout with memory to spare, or else the leanest, unless that needs more than a whole GPU."""
        layouts = list(self.layouts())
        leanest = max(layouts, key=lambda layout: layout.spare_gib)
        best = next((layout for layout in layouts if layout.spare_gib >= 0), leanest)
        return best if best.total_gib <= best.memory_gib else None


def choose_layout(machine: Machine, config: HubConfig, method: Method, longest: int, wanted: int) -> EmbeddedLayout:
    """Return the layout for `wanted` GPUs, or with 0 for as many as the model needs. On a CPU it has none."""
    finetune = _Finetune(machine=machine, config=config, method=method, longest=longest, wanted_gpus=wanted)
    usable = len(finetune.workload.gpus)
    if wanted > usable:
        cause = f"--gpus is {wanted}, but this machine has {usable} that can train together."
        raise UserError(cause, "Lower it, or leave it out.")
    if wanted > 1 and method.optimizer != "adamw":
        raise UserError("8-bit Adam cannot update weights that are sharded over GPUs.", "Use adamw, or --gpus 1.")
    if not usable:
        return EmbeddedLayout()
    if layout := finetune.best_layout():
        # Without an estimate, it takes the leaner way.
        return layout if layout.learner else replace(layout, whole_segments=True)
    estimate = "\n".join(max(finetune.layouts(), key=lambda layout: layout.spare_gib).estimate_lines())
    changes = ", or ".join(_changes_that_fit(finetune)) or "choose a smaller model"
    raise UserError(
        f"By the estimate, this fine-tune does not fit the GPUs with rows of {longest} tokens.\n{estimate}",
        f"{changes[0].upper()}{changes[1:]}.",
    )


def _changes_that_fit(finetune: _Finetune) -> Iterator[str]:
    method = finetune.method
    if finetune.wanted_gpus and replace(finetune, wanted_gpus=0).best_layout():
        yield "leave out --gpus"
    lengths = range(_CONTEXT_STEP, finetune.longest, _CONTEXT_STEP)
    if steps := bisect_left(lengths, True, key=lambda each: not replace(finetune, longest=each).best_layout()):
        yield f"lower model.context to {steps * _CONTEXT_STEP}"
    with_lora = replace(method, lora_rank=method.lora_rank or 16)
    rank = "" if method.lora_rank else " --lora-rank 16"
    if rank and replace(finetune, method=with_lora).best_layout():
        yield f"give{rank}"
    elif method.qat == "none" and replace(finetune, method=replace(with_lora, quantize="nf4")).best_layout():
        yield f"give{rank} --quantize nf4"
