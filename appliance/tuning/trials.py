"""One trial: an ordinary run, which is stopped early if it does poorly."""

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
from appliance.supervisor.launch import ask_to_stop, start_run, wait_for_end
from appliance.utils.files import remove_tree

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Ending:
    state: str
    """`complete`, `pruned` or `failed`."""
    score: float | None = None
    reason: str = ""


def play(
    folder: RunFolder, recipe: Recipe, is_poor: Callable[[int, float], bool], tell: Callable[[str], None]
) -> Ending:
    """`is_poor` hears each step, with the mean reward since the first update. An earlier start of the run goes on."""
    if _needs_start(folder):
        start_run(folder, recipe)
    with Reader(folder) as reader:
        try:
            return _follow(reader, is_poor, tell)
        finally:
            if (run := reader.run()).pid:
                if not run.state.ended:
                    ask_to_stop(run.pid)
                wait_for_end(reader)


def drop_weights(folder: RunFolder) -> None:
    for name in ("checkpoints", "best", "model"):
        remove_tree(folder.path / name)


def _needs_start(folder: RunFolder) -> bool:
    if not folder.store.exists():
        return True
    with Reader(folder) as reader:
        return (run := reader.run()).state != RunState.FINISHED and not run.pid


def _follow(reader: Reader, is_poor: Callable[[int, float], bool], tell: Callable[[str], None]) -> Ending:
    told = 0
    while True:
        run, steps = reader.run(), reader.steps()
        for step in steps[told:]:
            tell(f"  {step_line(step, run.total_steps)}")
            # The first step's episodes come from the starting model, whatever the settings of training.
            rewards = [each.reward for each in steps[1 : step.step]]
            if rewards and step.step < run.total_steps and is_poor(step.step, fmean(rewards)) and not run.state.ended:
                return Ending("pruned", reason=f"Its reward by step {step.step} was below the median.")
        told = max(told, len(steps))
        if run.state == RunState.FINISHED:
            last = [each.rate for each in reader.evals() if each.step == run.step]
            return Ending("complete", last[0]) if last else Ending("failed", reason="It has no held-out score.")
        if run.state == RunState.FAILED:
            return Ending("failed", reason=run.error)
        if run.state == RunState.STOPPED:
            raise KeyboardInterrupt
        if run.paused_for:
            if any(each.rule == "disk_full" and each.message == run.paused_for for each in reader.alerts()):
                raise InfraError(run.paused_for)
            return Ending("pruned", reason=run.paused_for)
        time.sleep(_POLL_SECONDS)
