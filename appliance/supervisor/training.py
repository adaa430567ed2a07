"""The course of a run: evaluate, train step by step, save, export, evaluate again."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from appliance.errors import InfraError
from appliance.gateway.engine import Engine
from appliance.recipe.schema import Recipe
from appliance.records import Ending, Group, Task
from appliance.rollout.advantages import batch
from appliance.rollout.episode import broken_because
from appliance.rollout.feed import task_feed
from appliance.rollout.gate import Gate
from appliance.rollout.scheduler import Play, Scheduler, fits
from appliance.store.rewind import evaluated_steps, rewind, used_tasks, void
from appliance.store.writer import Writer
from appliance.supervisor.link import Hello, TrainerLink
from appliance.supervisor.steering import Steering
from appliance.supervisor.task_sets import TaskSets

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Stopped(Exception):
    """The user asked the run to stop."""


async def unless_stopped(work: Awaitable[_T], stop: asyncio.Event) -> _T:
    task, asked = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
    finally:
        asked.cancel()
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        raise Stopped
    return task.result()


@dataclass
class Training:
    recipe: Recipe
    tasks: TaskSets
    gate: Gate
    play: Play
    engine: Engine
    link: TrainerLink
    store: Writer
    stop: asyncio.Event
    steering: Steering

    async def run(self, hello: Hello) -> None:
        self._step = self._saved = hello.step
        self._label = hello.label
        self.engine.now_serving(hello.step, hello.label)
        self._scheduler = self._resumed_scheduler()
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self.link.failure())
            self._baseline = tasks.create_task(self._evaluate() if self._step == 0 else asyncio.sleep(0))
            admitting = tasks.create_task(self._scheduler.admit())
            try:
                while self._step < self.recipe.train.steps:
                    await self._one_step()
            except Stopped:
                admitting.cancel()
                # Without its evaluation, the starting point would be lost behind a checkpoint.
                if not self._baseline.cancel() and self._step > self._saved:
                    await self._save()
                raise
            admitting.cancel()
            await unless_stopped(self._baseline, self.stop)
            await self._save(export=self.recipe.train.trainer != "slime")
            await unless_stopped(self._evaluate(), self.stop)
            watching.cancel()

    def _resumed_scheduler(self) -> Scheduler:
        train, db = self.recipe.train, self.store.db
        ready = rewind(db, self._step, {task.id: task for task in self.tasks.train})
        # Groups that were played under other settings, or that no longer have a place, are played again.
        settings = self.recipe.model_dump_json(exclude={"eval": True, "train": {"steps", "lr", "save_every"}})
        if self.store.get("sampled_with") != settings or not fits(ready, self._step, train):
            void(db, [group.id for group in ready])
            ready = []
        self.store.set(sampled_with=settings, checkpoint_step=self._step or None)
        order = task_feed(self.tasks.train, train.seed, used_tasks(db))
        feed = self.gate.feed(order, len(self.tasks.train), ahead=2 * train.groups)
        return Scheduler(train, feed, self._play_unless_paused, self.store, self._step, ready)

    async def _one_step(self) -> None:
        if self.stop.is_set():
            raise Stopped
        step, began = self._step + 1, time.time()
        groups = await unless_stopped(self._next_batch(), self.stop)
        batched, order, metrics = time.time(), batch(step, groups, self.recipe.train.mask_unfinished), {}
        if order:
            self.store.set(activity=f"Training step {step}")
            metrics = await self.link.train(order)
        if not self._baseline.done():
            self.store.set(activity="Evaluating the starting model")
            await unless_stopped(asyncio.shield(self._baseline), self.stop)
        with self.engine.holding():
            self._label = await self.link.update(step) if order else self._label
            self.engine.now_serving(step, self._label)
        self._step = step
        self._scheduler.now_at(step)
        self.store.add_step(
            step, groups, metrics | {"staleness": _staleness(step, groups)} | _turn_counts(groups), began, batched
        )
        figures = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        _log.info("Step %d: %s", step, figures or "every group had equal rewards, so there was nothing to learn")
        if step % self.recipe.train.save_every == 0 and step < self.recipe.train.steps:
            await self._save()

    async def _next_batch(self) -> list[Group]:
        """The trainer is idle meanwhile, so this is when it saves on request."""
        groups = asyncio.ensure_future(self._batch_unless_paused())
        try:
            while not groups.done() or self.steering.save_wanted.is_set():
                if self.steering.save_wanted.is_set():
                    self.steering.save_wanted.clear()
                    if self._step > self._saved:
                        await self._save()
                self.store.set(activity=f"Playing episodes for step {self._step + 1}")
                with suppress(Stopped):
                    await unless_stopped(asyncio.shield(groups), self.steering.save_wanted)
            return groups.result()
        finally:
            groups.cancel()

    async def _batch_unless_paused(self) -> list[Group]:
        groups = await self._scheduler.next_batch()
        await self.steering.going.wait()
        return groups

    async def _play_unless_paused(self, group: Group, rollout: int, temperature: float) -> None:
        await self.steering.going.wait()
        await self.play(group, rollout, temperature)

    async def _save(self, export: bool = False) -> None:
        self.store.set(activity="Writing the model" if export else f"Saving step {self._step}")
        self.store.flush()
        await self.link.save(self._step, export)
        self._saved = self._step
        self.store.set(checkpoint_step=self._step, **{"exported_step": self._step} if export else {})
        self.store.event("checkpoint", f"Saved step {self._step}.")
        _log.info("Saved step %d", self._step)

    async def _evaluate(self) -> None:
        step, settings, began = self._step, self.recipe.eval, time.time()
        if not self.tasks.held_out or step in evaluated_steps(self.store.db):
            return
        self.store.set(activity=f"Evaluating the {'trained' if step else 'starting'} model")
        if not (tasks := await self.gate.usable(self.tasks.held_out)):
            self.store.alert("eval", "No held-out task was admitted, so nothing is evaluated.")
            return
        groups = [self.store.begin_group("eval", task, 0, step) for task in tasks]
        async with asyncio.TaskGroup() as playing:
            for group in groups:
                playing.create_task(self._scheduler.play_group(group, settings.samples, settings.temperature))
        if all(failures := [broken_because(group) for group in groups]):
            raise InfraError(
                f"Every episode of the evaluation failed. The last cause, on {groups[-1].task.id}: {failures[-1]}"
            )
        if not any(group.scored for group in groups):
            for group in groups:
                self.store.end_group(group, "cancelled")
            self.store.alert("eval", f"The evaluation at step {step} was cancelled.")
            return
        self._note_changed_conditions(tasks)
        self.store.add_eval(step, groups, len(groups) * settings.samples, began)
        if not step:
            self.store.set(activity="Working on step 1")
        _log.info("Evaluated step %d", step)

    def _note_changed_conditions(self, tasks: list[Task]) -> None:
        wanted: dict[str, Any] = {"agent": True, "model": {"context"}, "eval": {"temperature"}}
        conditions = repr((self.recipe.model_dump(include=wanted), [task.id for task in tasks]))
        if evaluated_steps(self.store.db) and self.store.get("evaluated_with") != conditions:
            message = "had other tasks, agent settings or temperature than the one before, so they do not compare."
            self.store.alert("eval", f"The evaluation after step {self._step} {message}")
        self.store.set(evaluated_with=conditions)


def _staleness(step: int, groups: list[Group]) -> int:
    """How many steps older than the weights being trained the batch's oldest token is."""
    versions = [episode.version for group in groups for episode in group.scored if episode.version is not None]
    return step - 1 - min(versions, default=step - 1)


def _turn_counts(groups: list[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.scored]
    finishes = Counter(turn.finish for episode in episodes for turn in episode.turns)
    return {
        "turns": finishes.total(),
        "segments": sum(len({turn.segment for turn in episode.turns}) for episode in episodes),
        "malformed_calls": finishes["malformed_call"],
        "turns_cut_off": finishes["turn_tokens"],
        "full_contexts": sum(episode.ending == Ending.CONTEXT_LIMIT for episode in episodes),
    }
