"""Which trainer runs where, and what must be set up first."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import Machine, has_bfloat16
from appliance.plan.warm_start import warm_start_steps
from appliance.recipe.budget import TURNS, agent_budget
from appliance.recipe.schema import GpusConfig, Recipe
from appliance.trainers.settings import EmbeddedSettings, SlimeSettings

STARTER = "starter"
AGENT_PROGRAMS = ("qwen_code", "claude_code", "codex", "opencode", "pi", "mini_swe_agent", "command")
_LEAST_CONTEXT, _LEAST_REPLY, _LEAST_THINKING = 8192, 16, 1024
_FEW_TURNS = 4


@dataclass(frozen=True)
class TrainerLaunch:
    argv: list[str]
    env: dict[str, str]
    settings: EmbeddedSettings | SlimeSettings
    """To be written to the run's `trainer.json`."""


@dataclass(frozen=True)
class Plan(ABC):
    recipe: Recipe
    machine: Machine
    trainer: str
    train_gpus: tuple[int, ...]
    serve_gpus: tuple[int, ...]
    estimate: tuple[str, ...]
    notes: tuple[str, ...]
    load_notes: tuple[str, ...] = field(default=(), kw_only=True)
    """What the load of the moment has changed. The run's own plan is made later, and cannot say so."""

    @property
    def precision(self) -> str:
        return "bfloat16" if self.trainer == "slime" or any(map(has_bfloat16, self.machine.gpus[:1])) else "float32"

    @property
    def setup(self) -> dict[str, str]:
        """The set-up steps in order. What is cheap to check comes before any large download."""
        agent, (before, after) = self.recipe.agent.name, self.trainer_steps()
        sandbox = self.recipe.sandbox
        place = " through SWE-ReX" if sandbox.swerex else " through Ray" if self.recipe.cluster.address else ""
        return {
            "sandbox": f"Start a sandbox{place} ({sandbox.runtime})",
            "tasks": f"Read the tasks ({self.recipe.tasks.source})",
            **before,
            "model": f"Get the model ({self.recipe.model.name})",
            **({"agent": f"Get the agent ({agent})"} if agent in AGENT_PROGRAMS else {}),
            **warm_start_steps(self.recipe),
            **after,
            "trainer": "Start the trainer",
        }

    @abstractmethod
    def trainer_steps(self) -> tuple[dict[str, str], dict[str, str]]:
        """The trainer's own set-up steps: those before the model is downloaded, and those after."""

    @abstractmethod
    def launch(self, folder: Path, model: Path, sockets: Path) -> TrainerLaunch: ...

    @abstractmethod
    def command(self, folder: Path) -> list[str]:
        """The trainer's command line, as far as it is known before the run starts."""


def settled(recipe: Recipe, machine: Machine, earlier: Recipe | None = None) -> Recipe:
    """The recipe with train.trainer = "slime" if that is the trainer. A run keeps the one of its `earlier` recipe."""
    train = recipe.train
    # Only the embedded trainer has LoRA, so to ask for LoRA is to choose it.
    lora = train.lora_rank > 0 and "lora_rank" in train.model_fields_set
    if train.trainer != "auto":
        slime = train.trainer == "slime"
    elif earlier:
        slime = earlier.train.trainer == "slime"
    else:
        slime = recipe.gpus != GpusConfig() or bool(recipe.cluster.train_nodes) or (len(machine.gpus) > 1 and not lora)
    if slime and lora:
        raise UserError(
            f"train.lora_rank = {train.lora_rank}, but Slime trains all the weights and has no LoRA.",
            'Set train.lora_rank = 0, or train.trainer = "embedded".',
        )
    if not slime and recipe.gpus != GpusConfig():
        raise UserError(
            "gpus.train and gpus.serve split the GPUs for Slime, but this run has the embedded trainer.",
            'Set both to 0, or set train.trainer = "slime".',
        )
    if recipe.cluster.train_nodes and not (slime and recipe.gpus == GpusConfig()):
        raise UserError(
            "cluster.train_nodes gives whole nodes to Slime, so it goes with neither [gpus] nor the embedded trainer.",
            "Remove one of them. For sandboxes alone, cluster.address is enough.",
        )
    return with_train(recipe, trainer="slime", lora_rank=0) if slime else recipe


def with_train(recipe: Recipe, **values: object) -> Recipe:
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=values)})


def open_ports(recipe: Recipe) -> UserError | None:
    """Why a run may not start, if it would open a port beyond loopback that needs no secret."""
    if not recipe.cluster.train_nodes or recipe.cluster.private_network:
        return None
    return UserError(
        "Among GPU nodes, PyTorch, NCCL and SGLang open ports that can ask for no secret, and whoever reaches them "
        "can run code there.",
        "Let only the cluster's own nodes reach each other, and then set cluster.private_network = true.",
    )


def recipe_notes(recipe: Recipe) -> list[str]:
    notes = []
    if refusal := open_ports(recipe):
        notes.append(f"The run will not start yet. {refusal.cause} {refusal.fix}")
    if recipe.agent.name in ("builtin", *AGENT_PROGRAMS) and recipe.agent.max_turns <= 2:
        notes.append(
            f"{recipe.agent.name} can do little in agent.max_turns = {recipe.agent.max_turns}. "
            f"Its own budget has {agent_budget(recipe.agent.name)[TURNS]}."
        )
    # `builtin` cuts each result to a ninth of the context, so a few turns always fit.
    may_overflow = recipe.agent.name in AGENT_PROGRAMS or (
        recipe.agent.name == "builtin" and recipe.agent.max_turns > _FEW_TURNS
    )
    if may_overflow and recipe.model.context < _LEAST_CONTEXT:
        notes.append(
            f"model.context = {recipe.model.context} holds a whole episode with all its tools' output. "
            "On real tasks most will be cut off, and score 0."
        )
    least = _LEAST_THINKING if recipe.model.thinking is True else _LEAST_REPLY
    if recipe.agent.max_turn_tokens < least:
        notes.append(f"With agent.max_turn_tokens = {recipe.agent.max_turn_tokens}, most replies will be cut off.")
    if recipe.sandbox.runtime == "process":
        notes.append('sandbox.runtime = "process": model-written code runs with your rights, files and network.')
    if recipe.sandbox.runtime == "proot":
        notes.append(
            'sandbox.runtime = "proot": model-written code can reach the network, and can get out if it tries.'
        )
    if any(each.startswith("modal") for each in recipe.sandbox.swerex):
        notes.append("sandbox.swerex rents machines from Modal, which bills them until the run ends.")
    if recipe.sandbox.swerex and recipe.cluster.address:
        notes.append("With sandbox.swerex set, no sandbox runs on Ray's workers.")
    return notes
