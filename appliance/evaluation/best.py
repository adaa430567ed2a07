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
"""An evaluation that lacks a greater share of its scores cannot be the best."""


@dataclass(frozen=True)
class CheckpointScore:
    """The held-out score of one step, as it counts in the choice of the best checkpoint."""

    step: int
    solved_tasks: float
    """The solved episodes over the samples of a task. An unscored episode adds nothing, so an outage never helps."""
    unscored_share: float

    @property
    def may_win(self) -> bool:
        return self.unscored_share <= _MOST_UNSCORED


def best_candidates(store: Queries) -> list[CheckpointScore]:
    """Return the scores of the newest evaluation and of those that compare with it, the oldest first."""
    evals = store.evals()
    newest = recorded_conditions(store, evals[-1].step) if evals else {}
    scores = []
    # A task that could not be checked is not played at all. Only an earlier evaluation shows that it is missing.
    expected_tasks: set[str] = set()
    for result in evals:
        conditions = recorded_conditions(store, result.step)
        if TASKS not in conditions or incomparable(conditions, newest):
            continue
        played_tasks = store.evaluated_tasks(result.step)
        expected_tasks |= played_tasks
        samples = (result.episodes + result.unscored) // len(played_tasks)
        expected_episodes = samples * len(expected_tasks)
        unscored_share = (expected_episodes - result.episodes) / expected_episodes
        scores.append(CheckpointScore(result.step, solved_tasks=result.solved / samples, unscored_share=unscored_share))
    return scores


def keep_best(folder: RunFolder, scores: Sequence[CheckpointScore]) -> list[str]:
    """Make `best/` hold the checkpoint with the highest score, and return notes for the user.

    Of equal scores the later wins. If step 0 wins, `best/` is left empty.
    """
    checkpoints = folder.kept_checkpoints()
    eligible = [score for score in scores if score.may_win and (score.step == 0 or score.step in checkpoints)]
    if not eligible:
        return []
    winner = max(eligible, key=lambda score: (score.solved_tasks, score.step)).step
    best = folder.path / "best" / folder.checkpoint(winner).name
    if winner and not _same_files(checkpoints[winner], best):
        link_checkpoint(checkpoints[winner], best)
    for earlier in folder.earlier_best():
        if step_of(earlier) == winner:
            _remove_checkpoint(earlier)
    notes = []
    for previous in step_folders(best.parent):
        if previous == best:
            continue
        if any(score.step == step_of(previous) for score in scores):
            _remove_checkpoint(previous)
        else:
            # It was never beaten, so it may still be the run's best.
            place = set_aside(previous, folder.path / "checkpoints" / f"earlier-best-{previous.name}")
            notes.append(
                f"Step {step_of(previous)} has no score that compares with the newest, "
                f"so step {winner} is now the best. Its checkpoint is kept in {place}."
            )
    return notes


def _remove_checkpoint(checkpoint: Path) -> None:
    """Delete a checkpoint. It loses its name first, so that half a checkpoint is never found."""
    shutil.rmtree(checkpoint.with_name(".old"), ignore_errors=True)
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(".old")))


def _same_files(source: Path, copy: Path) -> bool:
    """Whether `copy` has these weights, and not those of an earlier step with the same number."""
    names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
    same, _, _ = filecmp.cmpfiles(source, copy, names)
    return len(same) == len(names)
