"""Runs one trial of a search. A trial is an ordinary run, which is stopped early if it does poorly."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from appliance.errors import InfraError
from appliance.recipe.schema import Recipe
from appliance.records import RunState
from appliance.store.describe import step_line
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.views import RunView
from appliance.supervisor.launch import ask_to_stop, start_run, wait_for_end
from appliance.utils.files import remove_tree

_POLL_SECONDS = 0.5


ShouldPrune = Callable[[int, float], bool]
"""Is given a step and the mean reward since the first update, and says whether to stop the trial."""


@dataclass(frozen=True)
class TrialOutcome:
    """How a trial's run ended: with a held-out score, or with the reason that it has none."""

    state: str
    """`complete`, `pruned` or `failed`."""
    score: float | None = None
    reason: str = ""


def run_trial(folder: RunFolder, recipe: Recipe, should_prune: ShouldPrune, say: Callable[[str], None]) -> TrialOutcome:
    """Start the trial's run, or go on with an earlier start, and follow it. The run has ended when this returns."""
    if _needs_start(folder):
        start_run(folder, recipe)
    with Reader(folder) as reader:
        try:
            return _follow(reader, should_prune, say)
        finally:
            run = reader.run()
            if run.pid:
                if not run.state.ended:
                    ask_to_stop(run.pid)
                wait_for_end(reader)


def delete_weights(folder: RunFolder) -> None:
    for name in ("checkpoints", "best", "model"):
        remove_tree(folder.path / name)


def _needs_start(folder: RunFolder) -> bool:
    if not folder.store.exists():
        return True
    with Reader(folder) as reader:
        run = reader.run()
    return run.state != RunState.FINISHED and not run.pid


def _follow(reader: Reader, should_prune: ShouldPrune, say: Callable[[str], None]) -> TrialOutcome:
    """Print the run's steps until it ends, pauses itself or is to be pruned."""
    steps_seen = 0
    while True:
        run = reader.run()
        steps = reader.steps()
        for step in steps[steps_seen:]:
            say(f"  {step_line(step, run.total_steps)}")
            # The first step's episodes come from the starting model, whatever the settings of training.
            rewards = [earlier.reward for earlier in steps[1 : step.step]]
            if not rewards or step.step >= run.total_steps:
                continue
            # `should_prune` also records the reward for later trials, so it is called even if the run has ended.
            if should_prune(step.step, fmean(rewards)) and not run.state.ended:
                return TrialOutcome("pruned", reason=f"Its reward by step {step.step} was below the median.")
        steps_seen = max(steps_seen, len(steps))
        if outcome := _outcome_of(run, reader):
            return outcome
        time.sleep(_POLL_SECONDS)


def _outcome_of(run: RunView, reader: Reader) -> TrialOutcome | None:
    """The outcome of a run that has ended or paused itself. A stop from outside or a full disk ends the search."""
    if run.state == RunState.FINISHED:
        final_scores = [evaluation.rate for evaluation in reader.evals() if evaluation.step == run.step]
        if not final_scores:
            return TrialOutcome("failed", reason="It has no held-out score.")
        return TrialOutcome("complete", score=final_scores[0])
    if run.state == RunState.FAILED:
        return TrialOutcome("failed", reason=run.error)
    if run.state == RunState.STOPPED:
        raise KeyboardInterrupt
    if run.paused_for:
        if any(alert.rule == "disk_full" and alert.message == run.paused_for for alert in reader.alerts()):
            raise InfraError(run.paused_for)
        return TrialOutcome("pruned", reason=run.paused_for)
    return None
