"""A run's held-out evaluations. The caller keeps the weights still meanwhile."""

import ast
import asyncio
import hashlib
import json
import logging
import time
from typing import Any

from appliance.records import Task
from appliance.rollout.episode import broken_because
from appliance.rollout.scheduler import Scheduler, all_failed
from appliance.store.rewind import evaluated_steps
from appliance.supervisor.checkpoints import keep_as_best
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
        _note_conditions(course, step, tasks)
        store.add_eval(step, groups, len(groups) * settings.samples, began)
        _log.info("Evaluated step %d", step)
        course.warden.after_evaluation()
    await _keep_best(course)


async def _keep_best(course: Course) -> None:
    """Of equal scores, the later. Only evaluations that compare with the newest take part."""
    store = course.store
    query = "SELECT step FROM evals WHERE NOT voided AND step >= ? ORDER BY 1.0 * solved / episodes DESC, step DESC"
    if best := store.db.execute(query, (store.get("comparable_from") or 0,)).fetchone():
        try:
            await asyncio.to_thread(keep_as_best, course.folder, best[0])
        except OSError as error:
            store.alert("eval", f"The best checkpoint, of step {best[0]}, could not be kept: {error}")


def _note_conditions(course: Course, step: int, tasks: list[Task]) -> None:
    store = course.store
    wanted: dict[str, Any] = {"agent": True, "model": {"context"}, "eval": {"temperature"}}
    settings = course.recipe.model_dump(include=wanted)
    conditions = repr((settings, [task.id for task in tasks]))
    earlier, last = store.get("evaluated_with"), max(evaluated_steps(store.db), default=None)
    if isinstance(earlier, str) and last is not None:
        # Older runs kept only the conditions of their last evaluation.
        if not store.get(f"eval_conditions/{last}"):
            store.set(**{f"eval_conditions/{last}": json.dumps(ast.literal_eval(earlier)[0])})
        if earlier != conditions:
            message = "had other tasks, agent settings or temperature than the one before, so they do not compare."
            store.alert("eval", f"The evaluation after step {step} {message}")
    # A task that could not be checked today is no reason to give up the best checkpoint.
    contest = hashlib.sha256(repr((settings, [task.id for task in course.held_out])).encode()).hexdigest()
    if store.get("contest") != contest:
        if best := course.folder.best():
            store.alert(
                "eval", f"The conditions have changed, so step {step} replaces {best.name} as the best checkpoint."
            )
        store.set(contest=contest, comparable_from=step)
    store.set(evaluated_with=conditions, **{f"eval_conditions/{step}": json.dumps(settings)})
