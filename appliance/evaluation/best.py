"""Which of a run's evaluations is the best, and keeping its checkpoint in `best/`."""

import filecmp
import shutil
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from appliance.evaluation.conditions import TASKS, incomparable, recorded_conditions
from appliance.store.folder import RunFolder, step_of
from appliance.supervisor.checkpoints import link_checkpoint, set_aside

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


def best_candidates(db: sqlite3.Connection) -> list[Candidate]:
    """The newest evaluation and those that compare with it, the oldest first."""
    rows = db.execute("SELECT step, solved, episodes, unscored FROM evals WHERE NOT voided ORDER BY step").fetchall()
    newest = recorded_conditions(db, rows[-1]["step"]) if rows else {}
    entries = []
    # A task that could not be checked is not played at all. Only an earlier evaluation shows that it is missing.
    expected: set[str] = set()
    for step, solved, scored, unscored in rows:
        conditions = recorded_conditions(db, step)
        if TASKS not in conditions or incomparable(conditions, newest):
            continue
        query = "SELECT task FROM groups WHERE kind = 'eval' AND step = ? AND NOT voided"
        played = {task for (task,) in db.execute(query, (step,))}
        expected |= played
        samples = (scored + unscored) // len(played)
        wanted = samples * len(expected)
        entries.append(Candidate(step, solved / samples, (wanted - scored) / wanted))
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
    for other in [each for each in kept.parent.glob("step-*") if each != kept]:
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
