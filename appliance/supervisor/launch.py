"""Starting a run's supervisor, detached from the terminal, and asking it to stop."""

import fcntl
import os
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.recipe.schema import Recipe, WarmStartConfig
from appliance.store.base_model import base_model_folder, recorded_digests, refuse_other_weights
from appliance.store.damage import refuse_damaged
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.views import RunView
from appliance.supervisor.recovery import refuse_lost_checkpoints, refuse_weights_without_store
from appliance.utils.files import write_atomically
from appliance.utils.text import printable

_COMMAND = (sys.executable, "-P", "-m", "appliance.supervisor")
_START_SECONDS, _STOP_SECONDS = 120, 1800
_FIXED_ONCE_TRAINED = (("train", "lora_rank"), ("train", "lora_layers"))


def start_run(folder: RunFolder, recipe: Recipe, only_pilot: bool = False) -> None:
    """Returns once the supervisor has entered itself into the store."""
    folder.create()
    with folder.lock.open("a") as lock, folder.log("supervisor").open("ab") as log:
        if not _take(lock.fileno(), folder):
            raise UserError(
                f"The run {folder.name} is already running.",
                f"See it with `appliance watch {folder.name}`, or end it with `appliance stop {folder.name}`.",
            )
        refuse_unfit_resume(folder, recipe)
        write_atomically(folder.recipe, dump_recipe(recipe))
        # The supervisor inherits the lock, so there is no moment at which a second one could take it.
        process = subprocess.Popen(
            [*_COMMAND, str(folder.path), str(lock.fileno()), *["pilot"] * only_pilot],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        ended = process.poll() is not None
        if folder.store.exists():
            with Reader(folder) as reader:
                if reader.supervisor_id() == process.pid:
                    return
        if ended:
            tail = folder.log("supervisor").read_text(errors="replace")[-2000:]
            raise InfraError(f"The supervisor ended at once:\n{printable(tail)}")
        time.sleep(0.03)
    raise InfraError(f"Waited {_START_SECONDS} s for the supervisor to start.", f"See {folder.log('supervisor')}.")


def ask_to_stop(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)


def wait_for_end(reader: Reader) -> RunView:
    deadline = time.monotonic() + _STOP_SECONDS
    while (view := reader.run()).pid:
        if time.monotonic() > deadline:
            cause = f"Waited {_STOP_SECONDS} s for the run to stop. It is at: {view.activity}."
            raise InfraError(cause, f"`kill -9 {view.pid}` ends it, and loses the steps since its last checkpoint.")
        time.sleep(0.2)
    return view


def secrets_given() -> list[str]:
    """The names of those that a supervisor reads once, at its start."""
    return [name for name in ("APPLIANCE_WEBHOOK", "WANDB_API_KEY") if os.environ.get(name, "").strip()]


def last_recipe(folder: RunFolder) -> Recipe:
    """What the run last started with. The user may have edited its file since."""
    with Reader(folder) as reader:
        text = reader.get("recipe")
    return Recipe.model_validate(tomllib.loads(text)) if isinstance(text, str) else load_recipe(str(folder.recipe))


def _take(lock: int, folder: RunFolder) -> bool:
    """A supervisor that has recorded its ending holds the lock while it sends its last reports."""
    tries = 10
    if folder.store.exists():
        with Reader(folder) as reader:
            tries = 10 * _START_SECONDS if (run := reader.run()).state.ended and run.pid else tries
    for _ in range(tries):
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.1)
    return False


def refuse_unfit_resume(folder: RunFolder, recipe: Recipe) -> None:
    """Raise if the run in `folder`, if there is one, cannot go on with `recipe`. Nothing has been changed by then."""
    if folder.store.exists():
        refuse_damaged(folder.store)
        refuse_lost_checkpoints(folder)
        _refuse_another_model(folder, recipe)
    else:
        refuse_weights_without_store(folder)


def _names_a_copy(folder: RunFolder, before: Recipe, recipe: Recipe) -> bool:
    """Whether the recipe names the base model in a new folder, and the run has digests to check that by."""
    moved = recipe.model.name != before.model.name and os.path.isabs(recipe.model.name)
    return moved and not before.warm_start.demonstrations and bool(recorded_digests(folder))


def _refuse_another_model(folder: RunFolder, recipe: Recipe) -> None:
    with Reader(folder) as reader:
        if not reader.episodes(limit=1):
            return
        has_results = bool(reader.run().step or reader.evals())
        model = base_model_folder(reader)
    before = last_recipe(folder)
    if (before.train.trainer == "slime") != (recipe.train.trainer == "slime"):
        raise UserError(
            f"The run {folder.name} cannot change train.trainer: one trainer does not read the other's checkpoints.",
            f"Resume it with `appliance resume {folder.name}`, or export it and start a run from that model.",
        )
    fixed = [*_FIXED_ONCE_TRAINED]
    if _names_a_copy(folder, before, recipe):
        model = Path(recipe.model.name)
        refuse_other_weights(folder, model)
    else:
        fixed += [("model", "name"), ("model", "revision")]
    if has_results and (before.warm_start.demonstrations or recipe.warm_start.demonstrations):
        fixed += [("warm_start", key) for key in WarmStartConfig.model_fields]
    for table, key in fixed:
        old, new = (getattr(getattr(each, table), key) for each in (before, recipe))
        if old != new:
            moved = " If the model has only moved, make its old path a link to it." if key == "name" else ""
            raise UserError(
                f"The run {folder.name} began with {table}.{key} = {old!r}, and cannot go on with {new!r}.",
                f"Resume it with `appliance resume {folder.name}`, or choose another run.name.{moved}",
            )
    # Weights that have left the hub's cache are fetched again, and checked then.
    if has_results and any(model.glob("*.safetensors")):
        refuse_other_weights(folder, model)
