"""Which of a run's evaluations is the best, and keeping its checkpoint in `best/`."""

import filecmp
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from appliance.evaluation.conditions import TASKS, incomparable, recorded_conditions
from appliance.store.folder import RunFolder
from appliance.store.queries import Queries
from appliance.trainers.checkpoints import link_checkpoint, set_aside
from appliance.utils.step_folders import step_folders, step_of

_MOST_UNSCORED = 0.2


@dataclass(frozen=True)
class Candidate:
    """An evaluation in the contest for the best checkpoint."""

    step: int
    solved_tasks: float
    """The solved episodes over the samples of a task. An unscored episode adds nothing, so an outage never helps."""
    unscored_share: float

    @property
    def may_win(self) -> bool:
        return self.unscored_share <= _MOST_UNSCORED


def best_candidates(store: Queries) -> list[Candidate]:
    """The newest evaluation and those that compare with it, the oldest first."""
    evals = store.evals()
    newest = recorded_conditions(store, evals[-1].step) if evals else {}
    entries = []
    # A task that could not be checked is not played at all. Only an earlier evaluation shows that it is missing.
    expected: set[str] = set()
    for result in evals:
        conditions = recorded_conditions(store, result.step)
        if TASKS not in conditions or incomparable(conditions, newest):
            continue
        played = store.evaluated_tasks(result.step)
        expected |= played
        samples = (result.episodes + result.unscored) // len(played)
        wanted = samples * len(expected)
        entries.append(Candidate(result.step, result.solved / samples, (wanted - result.episodes) / wanted))
    return entries


def keep_best(folder: RunFolder, entries: Sequence[Candidate]) -> list[str]:
    """Make `best/` hold the winner, and return notes. Of equal scores the later wins. If step 0 does, it is empty."""
    checkpoints = folder.kept_checkpoints()
    candidates = [entry for entry in entries if entry.may_win and entry.step in (0, *checkpoints)]
    if not candidates:
        return []
    winner = max(candidates, key=lambda entry: (entry.solved_tasks, entry.step)).step
    kept = folder.path / "best" / folder.checkpoint(winner).name
    if winner and not _same_files(checkpoints[winner], kept):
        link_checkpoint(checkpoints[winner], kept)
    for again_best in [path for path in folder.earlier_best() if step_of(path) == winner]:
        _remove(again_best)
    notes = []
    for other in [path for path in step_folders(kept.parent) if path != kept]:
        if any(entry.step == step_of(other) for entry in entries):
            _remove(other)
        else:
            # It was never beaten, so it may still be the run's best.
            place = set_aside(other, folder.path / "checkpoints" / f"earlier-best-{other.name}")
            notes.append(
                f"Step {step_of(other)} has no score that compares with the newest, so step {winner} is now the best. "
                f"Its checkpoint is kept in {place}."
            )
    return notes


def _remove(checkpoint: Path) -> None:
    """It loses its name first, so that half a checkpoint is never found."""
    shutil.rmtree(checkpoint.with_name(".old"), ignore_errors=True)
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(".old")))


def _same_files(source: Path, copy: Path) -> bool:
    """Whether `copy` has these weights, and not those of an earlier step with the same number."""
    names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
    same, _, _ = filecmp.cmpfiles(source, copy, names)
    return len(same) == len(names)
