"""The plan for one GPU or none."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import ApplianceError
from appliance.machine.detect import Machine
from appliance.recipe.notes import loss_notes
from appliance.recipe.schema import Recipe, SlimeConfig
from appliance.trainers.base import Plan, TrainerLaunch, recipe_notes, with_train
from appliance.trainers.embedded.environment import planned_python
from appliance.trainers.embedded.estimate import embedded_concurrency, embedded_estimate
from appliance.trainers.model.download import config_folder
from appliance.trainers.settings import EmbeddedSettings, LossSettings, Schedule


@dataclass(frozen=True)
class EmbeddedPlan(Plan):
    serve_only: bool = False
    """Whether only the engine is wanted."""

    @property
    def cuda(self) -> bool:
        return bool(self.train_gpus)

    def trainer_steps(self) -> tuple[dict[str, str], dict[str, str]]:
        return {}, {"packages": f"Install PyTorch ({'CUDA' if self.cuda else 'CPU'})"}

    def command(self, folder: Path) -> list[str]:
        return [
            str(planned_python(self.cuda)),
            "-P",
            "-m",
            "appliance.trainers.embedded.worker",
            str(folder / "trainer.json"),
        ]

    def launch(self, folder: Path, model: Path, sockets: Path) -> TrainerLaunch:
        train = self.recipe.train
        settings = EmbeddedSettings(
            model=str(model),
            folder=str(folder),
            sockets=str(sockets),
            device="cuda" if self.cuda else "cpu",
            context=self.recipe.model.context,
            seed=train.seed,
            lr=train.lr,
            lora_rank=train.lora_rank,
            lora_layers=train.lora_layers,
            updates_per_step=train.updates_per_step,
            max_grad_norm=train.max_grad_norm,
            keep_checkpoints=train.keep_checkpoints,
            loss=LossSettings(
                train.temperature,
                train.clip_low,
                train.clip_high,
                train.kl,
                train.importance_cap,
                train.ratio,
                train.dual_clip,
            ),
            adam_beta2=train.adam_beta2,
            weight_decay=train.weight_decay,
            schedule=Schedule(train.steps, train.warmup_steps, train.lr_decay),
            bfloat16=self.precision == "bfloat16",
            on_policy=not train.max_staleness,
            serve_only=self.serve_only,
        )
        return TrainerLaunch(self.command(folder), worker_variables(self.machine.cpus), settings)


def embedded_plan(recipe: Recipe, machine: Machine) -> EmbeddedPlan:
    gpus = (0,) if machine.gpus else ()
    notes = recipe_notes(recipe) + loss_notes(recipe.train)
    if (idle := len(machine.gpus) - 1) > 0:
        notes.insert(0, f"The embedded trainer uses one GPU, the first in CUDA_VISIBLE_DEVICES, so {idle} stay idle.")
    sized = "concurrency" not in recipe.train.model_fields_set
    if gpus or sized:
        # Without the model's config.json there is no estimate, and the run's own download will say why.
        with suppress(ApplianceError):
            notes += embedded_estimate(recipe, machine, config := config_folder(recipe.model))
            if sized:
                recipe = with_train(recipe, concurrency=embedded_concurrency(recipe, machine, config))
    if recipe.slime != SlimeConfig():
        notes.append("The embedded trainer does not use the [slime] table.")
    return EmbeddedPlan(recipe, machine, "embedded", gpus, gpus, (), tuple(notes))


def worker_variables(cpus: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(cpus) if cpus < len(os.sched_getaffinity(0)) else "",
        # Idle OpenMP threads would otherwise spin on the cores that sandboxes need.
        "GOMP_SPINCOUNT": "30000",
        # Otherwise each large tensor is mapped and unmapped, and its pages fault anew. The trainer trims after a step.
        "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
        # Each thread's own heap would keep its own high-water mark.
        "MALLOC_ARENA_MAX": "1",
        # oneDNN keeps a kernel for each shape that it has seen, and the number of tokens is seldom the same.
        "LRU_CACHE_CAPACITY": "64",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    return {name: value for name, value in defaults.items() if value} | dict(os.environ) | {"HF_HUB_OFFLINE": "1"}
