"""What is scored: a model, a run's checkpoint, an endpoint, or the expert that plays gold patches."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from appliance.export.checkpoints import find_checkpoint
from appliance.export.exporting import original_model
from appliance.gold.toolsets import toolset_of
from appliance.home import PACKAGE
from appliance.progress import Progress
from appliance.provision.model import model_folder
from appliance.recipe.schema import Model, Recipe
from appliance.store.base_model import model_digests
from appliance.store.digests import digest
from appliance.store.folder import RunFolder, run_around


@dataclass(frozen=True)
class Subject:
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


def model_subject(model: Model, progress: Progress) -> Subject:
    folder = model_folder(model, progress)
    return Subject(model.name, digest(model_digests(folder)), folder, run_around(folder))


def checkpoint_subject(run: RunFolder, step: int | None) -> Subject:
    if step == 0:
        folder = original_model(run)
        return Subject(f"{run.name}:0", digest(model_digests(folder)), folder, run)
    found = find_checkpoint(run, step)
    return Subject(f"{run.name}:{found.step}", files_digest(found.path.rglob("*")), run=run, step=found.step)


def endpoint_subject(url: str, model: str, run: RunFolder | None) -> Subject:
    return Subject(model, f"{model} at {url}", run=run, url=url)


def gold_subject(recipe: Recipe, progress: Progress) -> Subject:
    toolset_of(recipe.agent.name)
    folder = model_folder(recipe.model, progress, weights=False)
    code = [path.read_bytes() for path in sorted(PACKAGE.glob("gold/*.py"))]
    tokenizer = files_digest(folder.glob("tokenizer*"))
    return Subject("gold", digest((code, tokenizer, recipe.train.seed)), folder, gold=True)


def files_digest(paths: Iterable[Path]) -> str:
    """A digest of files by their names, sizes and times."""
    facts = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
    return digest(facts)
