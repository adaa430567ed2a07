"""What is scored: a model, a run's checkpoint, an endpoint, or the expert that plays gold patches."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from appliance.gym.demonstrations.expert.toolsets import toolset_of
from appliance.recipe.schema import ModelConfig, Recipe
from appliance.store.base_model import model_digests
from appliance.store.folder import RunFolder, run_around
from appliance.trainers.checkpoints import find_checkpoint
from appliance.trainers.export import original_model
from appliance.trainers.model.download import model_folder
from appliance.utils.hashing import digest
from appliance.utils.paths import PACKAGE
from appliance.utils.progress import Progress


@dataclass(frozen=True)
class EvalTarget:
    label: str
    identity: str
    """Changes whenever the weights may have."""
    weights: Path | None = None
    run: RunFolder | None = None
    """The run that trained it, or that began with it."""
    step: int = 0
    url: str = ""
    gold: bool = False
    """Whether the expert plays. Of `weights` it uses only the tokenizer and the chat template."""

    @property
    def older_identity(self) -> str:
        """The identity that the first release gave it."""
        return files_digest(self.weights.iterdir()) if self.weights and not self.gold else self.identity


def model_target(model: ModelConfig, progress: Progress) -> EvalTarget:
    folder = model_folder(model, progress)
    return EvalTarget(model.name, digest(model_digests(folder)), folder, run_around(folder))


def checkpoint_target(run: RunFolder, step: int | None) -> EvalTarget:
    if step == 0:
        folder = original_model(run)
        return EvalTarget(f"{run.name}:0", digest(model_digests(folder)), folder, run)
    found = find_checkpoint(run, step)
    return EvalTarget(f"{run.name}:{found.step}", files_digest(found.path.rglob("*")), run=run, step=found.step)


def endpoint_target(url: str, model: str, run: RunFolder | None) -> EvalTarget:
    return EvalTarget(model, f"{model} at {url}", run=run, url=url)


def gold_target(recipe: Recipe, progress: Progress) -> EvalTarget:
    toolset_of(recipe.agent.name)
    folder = model_folder(recipe.model, progress, weights=False)
    code = [path.read_bytes() for path in sorted(PACKAGE.glob("gold/*.py"))]
    tokenizer = files_digest(folder.glob("tokenizer*"))
    return EvalTarget("gold", digest((code, tokenizer, recipe.train.seed)), folder, gold=True)


def files_digest(paths: Iterable[Path]) -> str:
    """A digest of files by their names, sizes and times."""
    facts = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
    return digest(facts)
