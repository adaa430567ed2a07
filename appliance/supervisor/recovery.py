"""Resuming a run whose newest weights are not where it left them. No weights are deleted, and each move is told."""

import shlex

from appliance.errors import UserError
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.warm_start import WarmStartFolder
from appliance.store.writer import Writer
from appliance.trainers.checkpoints import is_whole, link_checkpoint, set_aside
from appliance.utils.step_folders import step_name, step_of


def refuse_weights_without_store(folder: RunFolder) -> None:
    """Raise if a folder without a store holds weights. A new run there would take them for its own, or replace them."""
    model = folder.path / "model"
    weights = list(folder.kept_checkpoints().values())
    weights += [path for path in (WarmStartFolder(folder).model, model) if path.exists()]
    if not weights:
        return
    fix = f"Restore {folder.store.name} from a copy, or choose another run.name."
    if model.exists():
        fix += f" With model.name={model}, the new run starts from that model."
    cause = f"{folder.path} has no {folder.store.name}, but it holds a run's weights, such as {weights[-1].name}."
    raise UserError(cause, fix)


def refuse_lost_checkpoints(folder: RunFolder) -> None:
    """Raise if the run has saved a checkpoint and has none to go on from. It would begin again from step 0."""
    with Reader(folder) as reader:
        run = reader.run()
    if not run.checkpoint_step or folder.checkpoints():
        return
    checkpoints = folder.path / "checkpoints"
    fixes = ["Put them back."]
    best = folder.best()
    if best and is_whole(best):
        if step_of(best) >= run.checkpoint_step:
            return
        mkdir = shlex.join(["mkdir", "-p", str(checkpoints)])
        copy = shlex.join(["cp", "-a", str(best), str(checkpoints / best.name)])
        fixes.append(f"To go on from step {step_of(best)} instead: `{mkdir} && {copy}`.")
    fixes.append(f"Or start a new run with model.name={run.model}." if run.model else "Or start a new run.")
    cause = f"The run {folder.name} saved step {run.checkpoint_step}, but {checkpoints} has no checkpoint left."
    raise UserError(cause, " ".join(fixes))


def recover_checkpoint(folder: RunFolder) -> list[str]:
    """Put the newest checkpoint back from `best/`, if no other is left. Returns a note if it did."""
    refuse_lost_checkpoints(folder)
    best = folder.best()
    if folder.checkpoints() or not best or not is_whole(best):
        return []
    link_checkpoint(best, folder.checkpoint(step_of(best)))
    return [f"No checkpoint was left in {folder.path / 'checkpoints'}, so the run goes on from {best}."]


def set_aside_voided(folder: RunFolder, store: Writer, step: int) -> list[str]:
    """Move the best checkpoint and the model away if they are of a step after `step`, and return notes.

    Those steps are trained again, with another outcome. Nothing is deleted, since there may be no other copy.
    """
    notes = []
    while (best := folder.best()) and step_of(best) > step:
        place = set_aside(best, folder.path / "checkpoints" / f"voided-{best.name}")
        notes.append(f"Step {step_of(best)} is voided, so it is no longer the best checkpoint. It is now in {place}.")
    for earlier in folder.earlier_best():
        if step_of(earlier) > step:
            place = set_aside(earlier, earlier.with_name(f"voided-{step_name(step_of(earlier))}"))
            notes.append(f"Step {step_of(earlier)} is voided. Its checkpoint is now in {place}.")
    exported = int(store.get("exported_step") or 0)
    if exported > step:
        model = folder.path / "model"
        if model.exists():
            place = set_aside(model, folder.path / f"voided-model-{step_name(exported)}")
            notes.append(f"Step {exported} is voided. Its model is now in {place}.")
        store.set(exported_step=None)
    return notes


def lost_step_notes(store: Writer, step: int) -> list[str]:
    """Return a note if the store's history does not end at `step`, from which the run goes on."""
    last = store.last_step()
    if last < step:
        return [f"The store is older than the checkpoint, so the history lacks steps {last + 1} to {step}."]
    if last == step:
        return []
    origin = f"its newest checkpoint is of step {step}" if step else "it has no checkpoint"
    return [f"The run had reached step {last}, but {origin}. It trains again from step {step + 1}."]
