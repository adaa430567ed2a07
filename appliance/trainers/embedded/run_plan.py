"""The plan of a run with the embedded trainer: how its worker is launched, what disk it needs, and its set-up steps."""

import asyncio
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from appliance.machine.detect import GIB
from appliance.recipe.schema import with_train
from appliance.sandbox.runtime import ImagePulls
from appliance.trainers.base import Plan, SetupContext, TrainerLaunch, TrainerStep
from appliance.trainers.disk import DiskNeeds, output_needs, trained_state_gib
from appliance.trainers.embedded.compiler import check_compiler
from appliance.trainers.embedded.environment import (
    check_driver,
    planned_python,
    trainer_python,
    trainer_ready,
    worker_variables,
)
from appliance.trainers.embedded.plan.disk import CPU_PACKAGES_GIB, CUDA_PACKAGES_GIB, export_gib, staged_gib
from appliance.trainers.embedded.plan.engines import OWN, SGLANG, VLLM, adapter_modules
from appliance.trainers.embedded.plan.layout import EmbeddedLayout
from appliance.trainers.embedded.plan.search import number_bytes
from appliance.trainers.embedded.plan.settings import worker_settings
from appliance.trainers.embedded.plan.workload import Workload
from appliance.trainers.embedded.sglang_environment import SGLANG_GIB, ensure_sglang, sglang_ready
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from appliance.trainers.model.config import HubConfig
from appliance.trainers.rehearsal import rehearse, rehearsed_layout
from appliance.utils.hashing import digest
from appliance.utils.paths import home
from appliance.utils.progress import Progress

WORKER = "appliance.trainers.embedded.worker"
TURNS_NOTE = "SGLang and the learner take turns on the GPU, so sampling waits for each step: train.max_staleness is 0."
_EXPORT_SECONDS_PER_GIB = 5
"""An estimate."""
_LEAST_VOCABULARY = 100
"""The made-up episodes of a model without known sizes use only so many tokens."""
_KEYS_FOR_MEMORY = {"lora_rank", "lora_layers", "quantize", "optimizer", "kl"}


@dataclass(frozen=True, kw_only=True)
class EmbeddedPlan(Plan):
    """The plan of a run in which our own worker trains, and starts or reaches the engine."""

    trainer = "embedded"

    serve_only: bool = False
    """Whether only the engine is wanted, as for `eval`."""
    config: HubConfig | None = None
    """The model's config.json, if it is known. Its folder may hold no weights yet."""
    layout: EmbeddedLayout = field(default_factory=EmbeddedLayout)
    layouts: tuple[EmbeddedLayout, ...] = ()
    """The preferred layout, and those to take in turn if the rehearsal runs out of memory."""

    @cached_property
    def workload(self) -> Workload:
        return Workload(self.recipe, self.machine, self.config, self.serve_only)

    @property
    def engine(self) -> str:
        if self.layout.engine == VLLM:
            return VLLM
        return "sglang-adapters" if self.layout.engine == SGLANG and adapter_modules(self.workload) else "sglang"

    @property
    def worker_exports(self) -> bool:
        return self.layout.engine == OWN

    @property
    def export_start_seconds(self) -> float:
        # A checkpoint under LoRA is tiny, and says nothing of how long the whole model takes.
        sizes = self.workload.sizes
        gib = export_gib(sizes, self.recipe.train) if sizes and self.recipe.train.lora_rank else 0
        return super().export_start_seconds + _EXPORT_SECONDS_PER_GIB * gib

    @property
    def takes_turns(self) -> bool:
        return self.layout.takes_turns

    @property
    def evaluates_before_training(self) -> bool:
        if self.takes_turns:
            # The evaluation's episodes would run out of time while the engine sleeps.
            return True
        # Both at once would be no faster on the same cores, and would hold the sampler's cache beside the activations.
        return self.layout.engine == OWN and not self.cuda and not self.recipe.train.max_staleness

    @property
    def cuda(self) -> bool:
        return bool(self.train_gpus or self.serve_gpus)

    @property
    def _quantizes(self) -> bool:
        """Whether the worker needs bitsandbytes or torchao."""
        return self.recipe.train.quantize != "none" or self.recipe.train.optimizer == "adamw_8bit"

    def with_layout(self, layout: EmbeddedLayout) -> Self:
        has_bfloat16 = number_bytes(self.workload, layout.train_gpus + layout.serve_gpus) == 2
        return replace(
            self,
            recipe=with_train(self.recipe, max_staleness=0) if layout.takes_turns else self.recipe,
            layout=layout,
            train_gpus=layout.train_gpus,
            serve_gpus=layout.serve_gpus,
            precision="bfloat16" if has_bfloat16 else "float32",
        )

    def as_rehearsed(self, folder: Path) -> Self:
        return self.with_layout(rehearsed_layout(folder, self._layouts_by_key()))

    def refuse_unsafe_start(self) -> None:
        self._check_software()

    def check_machine(self, folder: Path, pulls: ImagePulls) -> list[str]:
        self._check_software()
        return []

    def _check_software(self) -> None:
        if self.cuda:
            check_driver(self.machine)
        if self.train_gpus and self.config:
            check_compiler(self.machine, self.config)

    def setup_disk(self) -> DiskNeeds:
        needs = {}
        sizes = self.workload.sizes
        if self.config and sizes and not any(self.config.path.parent.glob("*.safetensors")):
            needs["the model"] = (self.config.path.parent, sizes.published_bytes / GIB)
        if not trainer_ready(self.cuda, quantize=self._quantizes):
            needs["PyTorch"] = (home(), CUDA_PACKAGES_GIB if self.cuda else CPU_PACKAGES_GIB)
        if self.layout.engine == SGLANG and not sglang_ready():
            needs["SGLang"] = (home(), SGLANG_GIB)
        return needs

    def output_disk(self, folder: Path) -> DiskNeeds:
        sizes = self.workload.sizes
        if not sizes:
            return {}
        train = self.recipe.train
        checkpoint_gib = trained_state_gib(sizes, train.lora_rank)
        needs = dict(output_needs(self.recipe, folder, checkpoint_gib, export_gib(sizes, train)))
        if self.layout.engine != OWN:
            staged = staged_gib(sizes, train, self.engine != "sglang", number_bytes(self.workload, self.train_gpus))
            needs["weights on their way to the engine"] = (folder, staged)
        return needs

    def steps_after_download(self) -> list[TrainerStep]:
        steps = [TrainerStep("packages", f"Install PyTorch ({'CUDA' if self.cuda else 'CPU'})", self._get_packages)]
        if self.layout.engine == SGLANG:
            steps.append(TrainerStep("engine", "Install SGLang", self._get_sglang))
        if self.train_gpus and self.recipe.train.rehearse:
            steps.append(TrainerStep("rehearse", "Rehearse a step of full length", self._rehearse))
        return steps

    def install(self, progress: Progress) -> None:
        self._check_software()
        trainer_python(self.cuda, progress, quantize=self._quantizes)
        if self.layout.engine == SGLANG:
            ensure_sglang(progress)

    async def _get_packages(self, context: SetupContext) -> None:
        await asyncio.to_thread(trainer_python, self.cuda, context.progress, quantize=self._quantizes)

    async def _get_sglang(self, context: SetupContext) -> None:
        await asyncio.to_thread(ensure_sglang, context.progress)

    async def _rehearse(self, context: SetupContext) -> list[str]:
        sizes = self.workload.sizes
        vocabulary = sizes.vocabulary if sizes else _LEAST_VOCABULARY
        phases = ("loading the model", "training")
        notes = await rehearse(context, self._layouts_by_key(), vocabulary, self.with_layout, phases)
        if self.as_rehearsed(context.folder.path).takes_turns and not self.takes_turns:
            notes.append(TURNS_NOTE)
        return notes

    def _layouts_by_key(self) -> dict[str, EmbeddedLayout]:
        """The layouts in order of preference, each under a digest of all that its rehearsal depends on."""
        recipe = self.recipe
        gpus = sorted(self.machine.by_index[index].name for index in {*self.train_gpus, *self.serve_gpus})
        train = recipe.train.model_dump(include=_KEYS_FOR_MEMORY)
        common = (repr(self.workload.sizes), recipe.model.context, train, recipe.engine.flags, gpus)
        return {
            digest((layout.engine, layout.title, layout.gpus_per_engine, layout.memory_fraction, common)): layout
            for layout in self.layouts or (self.layout,)
        }

    def command(self, folder: Path) -> list[str]:
        python = planned_python(self.cuda, quantize=self._quantizes)
        return [str(python), "-P", "-m", WORKER, str(folder / "trainer.json")]

    def launch(self, folder: Path, model: Path, sockets: Path) -> TrainerLaunch:
        settings = self.worker_settings(folder, model, sockets)
        variables = worker_variables(self.machine.cpus, cuda=self.cuda)
        if self.machine.is_part:
            visible = ",".join(map(str, self.machine.by_index))
            variables |= {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return TrainerLaunch(argv=self.command(folder), env=variables, settings=asdict(settings))

    def worker_settings(self, folder: Path, model: Path, sockets: Path) -> EmbeddedSettings:
        return worker_settings(self.workload, self.layout, folder=folder, model=model, sockets=sockets)
