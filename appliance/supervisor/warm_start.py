"""The supervisor's side of a warm start. Each step runs in a child process, which gives its memory back afterwards."""

import json
import sys

from appliance.errors import InfraError, UserError
from appliance.recipe.keys import Affects
from appliance.recipe.schema import Recipe, settings_affecting
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.warm_start import WarmStartFolder
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import remove_tree, write_atomically
from appliance.utils.progress import Progress

_FORMAT = 1
_SECONDS = 30 * 86400


def prepare(recipe: Recipe, run_folder: RunFolder) -> None:
    """Discard a warm start that the recipe no longer describes, unless a score or a checkpoint rests on it."""
    folder = WarmStartFolder(run_folder)
    with Reader(run_folder) as reader:
        has_results = bool(run_folder.checkpoints() or reader.evals())
    if has_results:
        if recipe.warm_start.demonstrations and not folder.model.exists():
            raise UserError(
                f"The run builds on its warm model, which is no longer at {folder.model}.",
                "Put it back there, or start a new run.",
            )
        return
    wanted = {"format": _FORMAT, **settings_affecting(recipe, Affects.WARM_START)}
    if not folder.settings.exists() or json.loads(folder.settings.read_bytes()) != wanted:
        remove_tree(folder.path)
    if recipe.warm_start.demonstrations:
        folder.path.mkdir(exist_ok=True)
        write_atomically(folder.settings, json.dumps(wanted))


def carry_out(step: str, run_folder: RunFolder, progress: Progress) -> None:
    """Blocks until the step is done. One that was interrupted goes on where it stopped."""
    folder = WarmStartFolder(run_folder)
    if folder.model.exists() or (step != "finetune" and folder.result(step).exists()):
        return
    folder.error.unlink(missing_ok=True)
    command = [sys.executable, "-P", "-m", "appliance.gym.demonstrations.warm_start", str(run_folder.path), step]
    try:
        run_command("The warm start", command, seconds=_SECONDS, report=progress)
    except CommandFailed as failure:
        again = f"`appliance resume {run_folder.name}` goes on with it."
        if not folder.error.exists():
            raise InfraError(failure.cause, again) from failure
        error = json.loads(folder.error.read_bytes())
        raise (UserError if error["by_user"] else InfraError)(error["cause"], error["fix"] or again) from failure


def notes(step: str, run_folder: RunFolder) -> list[str]:
    result = WarmStartFolder(run_folder).result(step)
    return list(json.loads(result.read_bytes())["notes"]) if result.exists() else []


def cold_score(run_folder: RunFolder) -> str | None:
    """The fields of a `ColdEvalView` as JSON, once the cold model has been evaluated."""
    result = WarmStartFolder(run_folder).result("cold")
    score = json.loads(result.read_bytes()).get("score") if result.exists() else None
    return json.dumps(score) if score else None


def warm_start_steps(recipe: Recipe) -> dict[str, str]:
    """The titles of the warm start's set-up steps, by name and in order."""
    if not (count := recipe.warm_start.demonstrations):
        return {}
    steps = {"demonstrate": f"Demonstrate the gold patches (about {count} episodes)"}
    if recipe.eval.enabled:
        steps["cold"] = "Evaluate the model before its warm start"
    return steps | {"finetune": "Fine-tune on the demonstrations"}
