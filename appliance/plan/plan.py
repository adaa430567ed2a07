"""Which trainer runs where, and what must be set up first."""

import sys
from dataclasses import dataclass
from pathlib import Path

from appliance.machine.detect import Machine
from appliance.recipe.schema import Recipe
from appliance.trainers.settings import LossSettings, TrainerSettings

DEFAULT_RECIPE = "starter"
AGENT_PROGRAMS = ("qwen_code", "claude_code", "codex", "opencode", "pi", "mini_swe_agent", "command")


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    trainer: str
    train_gpus: tuple[int, ...]
    serve_gpus: tuple[int, ...]
    cpus: int
    notes: tuple[str, ...]

    @property
    def cuda(self) -> bool:
        return bool(self.train_gpus)

    @property
    def setup(self) -> dict[str, str]:
        """The set-up steps in order. What is cheap to check comes before any large download."""
        agent = self.recipe.agent.name
        return {
            "sandbox": f"Start a sandbox ({self.recipe.sandbox.runtime})",
            "tasks": f"Read the tasks ({self.recipe.tasks.source})",
            "model": f"Get the model ({self.recipe.model.name})",
            **({"agent": f"Get the agent ({agent})"} if agent in AGENT_PROGRAMS else {}),
            "packages": f"Install PyTorch ({'CUDA' if self.cuda else 'CPU'})",
            "trainer": "Start the trainer",
        }

    def command(self, folder: Path, python: Path = Path(sys.executable)) -> list[str]:
        return [str(python), "-P", "-m", "appliance.trainers.embedded", str(folder / "trainer.json")]

    def trainer_settings(self, model: Path, folder: Path, sockets: Path) -> TrainerSettings:
        train = self.recipe.train
        return TrainerSettings(
            model=str(model),
            folder=str(folder),
            sockets=str(sockets),
            device="cuda" if self.cuda else "cpu",
            context=self.recipe.model.context,
            seed=train.seed,
            lr=train.lr,
            lora_rank=train.lora_rank,
            updates_per_step=train.updates_per_step,
            max_grad_norm=train.max_grad_norm,
            keep_checkpoints=train.keep_checkpoints,
            loss=LossSettings(train.temperature, train.clip_low, train.clip_high, train.kl, train.importance_cap),
        )


def make_plan(recipe: Recipe, machine: Machine) -> Plan:
    gpus = (0,) if machine.gpus else ()
    notes = []
    if len(machine.gpus) > 1:
        notes.append(f"The embedded trainer uses one GPU, so {len(machine.gpus) - 1} stay idle.")
    if recipe.agent.name in ("builtin", *AGENT_PROGRAMS) and recipe.agent.max_turns <= 2:
        notes.append(
            f"{recipe.agent.name} can do little in agent.max_turns = {recipe.agent.max_turns}. "
            "docs/agents.md suggests limits for agents with tools."
        )
    if recipe.sandbox.runtime == "process":
        notes.append('sandbox.runtime = "process": model-written code runs with your rights, files and network.')
    if recipe.sandbox.runtime == "proot":
        notes.append(
            'sandbox.runtime = "proot": model-written code can reach the network, and can get out if it tries.'
        )
    return Plan(recipe, "embedded", gpus, gpus, machine.cpus, tuple(notes))
