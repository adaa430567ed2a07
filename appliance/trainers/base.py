"""What a trainer back end provides: a `Backend`, and the `Plan` that it makes for a recipe on a machine."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

from appliance.errors import UserError
from appliance.machine.detect import Machine
from appliance.recipe.schema import Recipe
from appliance.sandbox.runtime import ImagePulls
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.trainers.disk import DiskNeeds
from appliance.trainers.manifest import Manifest
from appliance.utils.progress import Progress


@dataclass(frozen=True)
class SetupContext:
    """What a trainer's set-up step is given."""

    folder: RunFolder
    store: Writer
    progress: Progress
    estimate_pulls: Callable[[], Awaitable[ImagePulls]]
    """The task images that the run has yet to pull."""
    model: Path | None
    """The folder of the weights to train. It is None until they have been downloaded."""


@dataclass(frozen=True)
class TrainerStep:
    """One of a trainer's own set-up steps. `run` may return notes for the user."""

    name: str
    title: str
    run: Callable[[SetupContext], Awaitable[list[str] | None]]


@dataclass(frozen=True)
class TrainerLaunch:
    """How to start a trainer's worker process. `settings` are written to `trainer.json` in the run's folder."""

    argv: list[str]
    env: dict[str, str]
    settings: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """A recipe fitted to a machine, for one trainer. Computing it changes nothing."""

    trainer: ClassVar[str]

    recipe: Recipe
    machine: Machine
    train_gpus: tuple[int, ...] = ()
    serve_gpus: tuple[int, ...] = ()
    precision: str = "float32"
    estimate: tuple[str, ...] = ()
    """The memory estimate, in lines."""
    notes: tuple[str, ...] = ()
    load_notes: tuple[str, ...] = field(default=())
    """What the load of the moment has changed. The run's own plan is made later, and cannot say so."""
    teacher: "Plan | None" = None
    """The plan of the teacher's engine, if the run starts one. `machine` is then what that leaves."""

    @property
    def engine(self) -> str:
        """The kind of client that the worker's engine needs."""
        return "sglang"

    @property
    def worker_exports(self) -> bool:
        """Whether the worker writes the final model when told to. Otherwise `Backend.export` does, afterwards."""
        return False

    @property
    def export_start_seconds(self) -> float:
        """How long an export takes besides writing and reading as much as a checkpoint holds."""
        return 30

    @property
    def evaluates_before_training(self) -> bool:
        """Whether a step is trained only once the evaluation that is under way has ended."""
        return False

    @abstractmethod
    def launch(self, folder: Path, model: Path, sockets: Path) -> TrainerLaunch:
        """How to start the worker for the run in `folder`. It finds `supervisor.sock` in `sockets`."""

    @abstractmethod
    def command(self, folder: Path) -> list[str]:
        """The worker's command line, as far as it is known before the run starts."""

    def as_rehearsed(self, folder: Path) -> Self:
        """The plan that the run in `folder` follows once it is set up. Its rehearsal may have changed the layout."""
        return self

    def gpus_to_lock(self) -> tuple[int, ...]:
        """The GPUs that no other run may use meanwhile, as nvidia-smi numbers them."""
        return self.train_gpus + self.serve_gpus

    def refuse_unsafe_start(self) -> None:  # noqa: B027
        """Raise `UserError` if the plan can be shown, but must not be run."""

    def install(self, progress: Progress) -> None:  # noqa: B027
        """Install all that the worker needs, for a caller that has no set-up steps. This blocks."""

    def setup_disk(self) -> DiskNeeds:
        """What the set-up has yet to write, as an estimate. This blocks."""
        return {}

    def output_disk(self, folder: Path) -> DiskNeeds:
        """What the run in `folder` has yet to write as it trains, as an estimate."""
        return {}

    def check_machine(self, folder: Path, pulls: ImagePulls) -> list[str]:
        """Raise if the machine is known to lack something that the run needs. Returns notes. This blocks."""
        return []

    def kernel_caches(self) -> list[Path]:
        """The folders that change while the trainer compiles GPU kernels."""
        return []

    def steps_before_download(self) -> list[TrainerStep]:
        """The set-up steps that are worth doing before the model's weights are downloaded."""
        return []

    def steps_after_download(self) -> list[TrainerStep]:
        return []


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder, with its manifest."""

    path: Path
    step: int
    manifest: Manifest


@dataclass(frozen=True)
class ExportJob:
    """Asks a back end to write a checkpoint into the empty folder `out`, as a Hugging Face model."""

    checkpoint: Checkpoint
    recipe: Recipe
    base_model: Path
    out: Path
    scratch: Path
    progress: Progress


class Backend(ABC):
    """A trainer, as the rest of the appliance sees it. `registry.py` lists the back ends by name."""

    name: ClassVar[str]

    def is_preferred(self, recipe: Recipe, machine: Machine) -> bool:
        """Whether `train.trainer = "auto"` should take this back end."""
        return False

    def adopt(self, recipe: Recipe) -> Recipe:
        """The recipe as this back end will run it. Raises `UserError` for settings that it cannot follow."""
        return recipe

    @abstractmethod
    def plan(self, recipe: Recipe, machine: Machine, folder: RunFolder | None) -> Plan:
        """Fit an adopted recipe to a machine. `folder` is the run's, which may exist already."""

    @abstractmethod
    def checkpoint_damage(self, checkpoint: Checkpoint) -> str:
        """What is wrong with one of this trainer's checkpoints, or nothing. A missing file may raise instead."""

    @abstractmethod
    def export(self, job: ExportJob) -> None: ...

    def export_adapter(self, job: ExportJob) -> None:
        """Write only the checkpoint's LoRA adapter, in PEFT's two files."""
        raise UserError(f"The trainer {self.name} trains no adapter.", "Leave out --adapter.")

    def readiness(self, machine: Machine) -> str:
        """For `doctor`: how much of the trainer is installed. Raises `ApplianceError` if it cannot run here."""
        return self.name
