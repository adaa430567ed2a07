"""A run's held-out evaluations. The caller keeps the weights still meanwhile."""

import asyncio
import logging
import time

from appliance.rollout.episode import broken_because
from appliance.rollout.scheduler import Scheduler, all_failed
from appliance.store.rewind import evaluated_steps
from appliance.supervisor.best import contest, keep_best
from appliance.supervisor.conditions import TASKS, incomparable, record_conditions, recorded_conditions
from appliance.supervisor.course import Course

_log = logging.getLogger(__name__)


def is_scheduled(course: Course, step: int) -> bool:
    every = course.recipe.eval.every
    return bool(course.held_out) and not course.pilot.alone and (not step or bool(every and not step % every))


def evaluation_activity(step: int) -> str:
    return f"Evaluating step {step}" if step else "Evaluating the starting model"


async def evaluate(course: Course, scheduler: Scheduler, step: int) -> None:
    store, settings, began = course.store, course.recipe.eval, time.time()
    if not course.held_out:
        return
    if step not in evaluated_steps(store.db):
        if not (tasks := await course.gate.usable(course.held_out)):
            store.alert("eval", "No held-out task was admitted, so nothing is evaluated.")
            return
        groups = [store.begin_group("eval", task, 0, step) for task in tasks]
        with course.warden.evaluating(evaluation_activity(step)):
            async with asyncio.TaskGroup() as playing:
                for group in groups:
                    playing.create_task(scheduler.play_group(group, settings.samples, settings.temperature))
        if not any(group.scored for group in groups) or all(map(broken_because, groups)):
            for group in groups:
                store.end_group(group, "failed" if broken_because(group) else "cancelled")
            if all(map(broken_because, groups)):
                raise all_failed("Every episode of the evaluation failed.", groups[-1])
            store.alert("eval", f"The evaluation at step {step} was cancelled.")
            return
        _note_conditions(course, step)
        store.add_eval(step, groups, len(groups) * settings.samples, began)
        _log.info("Evaluated step %d", step)
        _judge(course, step)
    await _keep_best(course)


def _note_conditions(course: Course, step: int) -> None:
    store, changed = course.store, ""
    if steps := evaluated_steps(store.db):
        # An older release's evaluation has no digest of the tasks if they were other ones.
        before = {TASKS: ""} | recorded_conditions(store.db, max(steps))
        if changed := ", ".join(incomparable(before, course.conditions)):
            message = f"differs from the one before in {changed}, so they do not compare."
            store.alert("eval", f"The evaluation after step {step} {message}")
    store.set(**{f"eval_differs_in/{step}": changed})
    record_conditions(store, step, course.conditions, course.task_digests)


def _judge(course: Course, step: int) -> None:
    entries = contest(course.store.db)
    if not entries[-1].may_win:
        course.store.alert(
            "eval",
            f"{entries[-1].unscored_share:.0%} of the held-out episodes after step {step} have no score, so that step "
            "cannot be the best.\nFix: `appliance episodes` shows why. `appliance eval` scores the step again.",
        )
    course.warden.after_evaluation([entry.step for entry in entries if entry.may_win])


async def _keep_best(course: Course) -> None:
    try:
        notes = await asyncio.to_thread(keep_best, course.folder, contest(course.store.db))
    except OSError as error:
        notes = [f"The best checkpoint could not be kept: {error}"]
    for text in notes:
        course.store.alert("eval", text)
