"""The model that a run builds on, known by the content of its files. A checkpoint is only right on those weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from appliance.errors import UserError
from appliance.recipe.schema import Recipe
from appliance.store.damage import stored_json
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.warm_start import WarmStartFolder
from appliance.store.writer import Writer
from appliance.utils.hashing import content_digest

ModelDigests = dict[str, str]
"""The digest of each file of a model, by its name."""

_FACT = "model_digests"
_WEIGHTS = ".safetensors"
_FILES = (f"*{_WEIGHTS}", "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template*")


def model_digests(model: Path) -> ModelDigests:
    """Return the digests of a model's weights, and of the files that say how they are used."""
    files = sorted(path for pattern in _FILES for path in model.glob(pattern) if path.is_file())
    with ThreadPoolExecutor(max_workers=8) as pool:
        return dict(zip((path.name for path in files), pool.map(content_digest, files), strict=True))


def base_model_folder(reader: Reader) -> Path:
    """Return the folder of the run's base model. A warm model moves with the run's folder."""
    warm = WarmStartFolder(reader.folder).model
    return warm if warm.exists() else Path(str(reader.get("model_folder")))


def recorded_digests(folder: RunFolder) -> ModelDigests:
    """Return the digests of the run's base model. An older release's store has none, and nor has a damaged one."""
    with suppress(UserError), Reader(folder) as reader:
        return dict(stored_json(str(reader.get(_FACT) or "{}")))
    return {}


def refuse_other_weights(folder: RunFolder, model: Path) -> None:
    """Raise if `model` holds other weights than the run recorded."""
    if recorded := recorded_digests(folder):
        _refuse_changed_weights(folder, model, _changed_files(recorded, model_digests(model)))


def record_base_model(store: Writer, folder: RunFolder, model: Path, digests: ModelDigests) -> list[str]:
    """Record the model that the run goes on with, and return notes on what has changed.

    Its weights may change only while no step, score or checkpoint rests on them.
    """
    recorded = store.get(_FACT)
    changed = _changed_files(stored_json(str(recorded)), digests) if recorded else []
    with Reader(folder) as reader:
        has_results = bool(folder.checkpoints() or reader.run().step or reader.evals())
    if has_results:
        _refuse_changed_weights(folder, model, changed)
    store.set(model_digests=json.dumps(digests))
    if not changed:
        return []
    # Groups that wait for a step were sampled from the model as it was.
    store.set(sampled_with=None)
    return [f"The model in {model} has changed since the run last started: {', '.join(changed)}."]


def _changed_files(old: ModelDigests, new: ModelDigests) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _refuse_changed_weights(folder: RunFolder, model: Path, changed: list[str]) -> None:
    if weights := [name for name in changed if name.endswith(_WEIGHTS)]:
        raise UserError(
            f"{model} holds other weights than the run {folder.name} began with: {weights[0]} differs.",
            "Put the run's own model back there, since its checkpoints build on it. For new weights, start a new run.",
        )


def known_model(recipe: Recipe, folder: RunFolder) -> Path | None:
    """Return the folder in which the run last found the recipe's model, if it is still there.

    A resumed run thus keeps the files that it began with, even if the hub has newer ones.
    """
    if not folder.store.exists():
        return None
    with Reader(folder) as reader:
        name = reader.get("model_name")
        path = reader.get("model_folder")
    if name == recipe.model.name and isinstance(path, str) and Path(path, "config.json").exists():
        return Path(path)
    return None
