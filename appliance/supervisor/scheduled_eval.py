"""A run's held-out evaluations. The caller keeps the weights still meanwhile."""

import asyncio
import logging
import time

from appliance.evaluation.best import best_candidates, keep_best
from appliance.evaluation.conditions import TASKS, incomparable, record_conditions, recorded_conditions
from appliance.rollout.dispatcher import Dispatcher
from appliance.rollout.episode import group_failure
from appliance.rollout.scheduler import all_failed_error
from appliance.supervisor.context import RunContext

_log = logging.getLogger(__name__)


def is_scheduled(context: RunContext, step: int) -> bool:
    every = context.recipe.eval.every
    return bool(context.held_out) and not context.pilot.alone and (not step or bool(every and not step % every))


def evaluation_activity(step: int) -> str:
    return f"Evaluating step {step}" if step else "Evaluating the starting model"


async def evaluate(context: RunContext, dispatcher: Dispatcher, step: int) -> None:
    store, settings, began = context.store, context.recipe.eval, time.time()
    if not context.held_out:
        return
    if step not in store.evaluated_steps():
        if not (tasks := await context.task_queue.usable(context.held_out)):
            store.alert("eval", "No held-out task was admitted, so nothing is evaluated.")
            return
        groups = [store.begin_group("eval", task, 0, step) for task in tasks]
        with context.health.evaluating(evaluation_activity(step)):
            async with asyncio.TaskGroup() as playing:
                for group in groups:
                    playing.create_task(dispatcher.play_group(group, range(settings.samples), settings.temperature))
        if not any(group.scored for group in groups) or all(map(group_failure, groups)):
            for group in groups:
                store.end_group(group, "failed" if group_failure(group) else "cancelled")
            if all(map(group_failure, groups)):
                raise all_failed_error("Every episode of the evaluation failed.", groups[-1])
            store.alert("eval", f"The evaluation at step {step} was cancelled.")
            return
        _note_conditions(context, step)
        store.add_eval(step, groups, len(groups) * settings.samples, began)
        _log.info("Evaluated step %d", step)
        _judge(context, step)
    await _keep_best(context)


def _note_conditions(context: RunContext, step: int) -> None:
    store, changed = context.store, ""
    if steps := store.evaluated_steps():
        # An older release's evaluation has no digest of the tasks if they were other ones.
        before = {TASKS: ""} | recorded_conditions(store, max(steps))
        if changed := ", ".join(incomparable(before, context.conditions)):
            message = f"differs from the one before in {changed}, so they do not compare."
            store.alert("eval", f"The evaluation after step {step} {message}")
    store.set_eval_differences(step, changed)
    record_conditions(store, step, context.conditions, context.task_digests)


def _judge(context: RunContext, step: int) -> None:
    entries = best_candidates(context.store)
    if not entries[-1].may_win:
        context.store.alert(
            "eval",
            f"{entries[-1].unscored_share:.0%} of the held-out episodes after step {step} have no score, so that step "
            "cannot be the best.\nFix: `appliance episodes` shows why. `appliance eval` scores the step again.",
        )
    context.health.after_evaluation([entry.step for entry in entries if entry.may_win])


async def _keep_best(context: RunContext) -> None:
    try:
        notes = await asyncio.to_thread(keep_best, context.folder, best_candidates(context.store))
    except OSError as error:
        notes = [f"The best checkpoint could not be kept: {error}"]
    for text in notes:
        context.store.alert("eval", text)
