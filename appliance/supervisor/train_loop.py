"""One trainer's part of a run: from the step that it restored, step by step, to the export and the last evaluation."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from appliance.errors import EngineError, InfraError
from appliance.gateway.clients.engine import EngineClient
from appliance.health.metrics import episode_metrics
from appliance.health.pilot_check import as_finding
from appliance.records import Group
from appliance.rollout.advantages import build_batch
from appliance.rollout.dispatcher import Dispatcher
from appliance.supervisor.context import RunContext
from appliance.supervisor.resume import resume_scheduler
from appliance.supervisor.scheduled_eval import evaluate, evaluation_activity, is_scheduled
from appliance.supervisor.stop import Stopped, unless_stopped
from appliance.trainers.checkpoints import size_of_next
from appliance.trainers.handle import Hello, TrainerFailure, TrainerHandle
from appliance.trainers.protocol import NOT_FINITE

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class _TimeIsUp(Exception):
    pass


class TrainLoop:
    def __init__(
        self,
        context: RunContext,
        engine: EngineClient,
        dispatcher: Dispatcher,
        link: TrainerHandle,
        hello: Hello,
        worker_exports: bool,
    ) -> None:
        self._context, self._recipe, self._store = context, context.recipe, context.store
        self._engine = engine
        self._dispatcher = dispatcher
        self._worker_exports = worker_exports
        self._link = link
        self._phase = context.health.phase
        self.step = self._saved = hello.step
        self._weight_version = hello.weight_version
        self._engine.now_serving(hello.step, hello.weight_version)
        context.pilot.forget_failures()
        self._scheduler = resume_scheduler(context, dispatcher, hello.step)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            watching = self._tasks.create_task(self._link.failure())
            self._begin_evaluation()
            minding = self._tasks.create_task(self._enforce_time_limit())
            admitting = self._tasks.create_task(self._scheduler.admit())
            try:
                await self._steps()
            except (TrainerFailure, EngineError):
                raise
            except (Stopped, InfraError):
                admitting.cancel()
                # While an evaluation runs, the weights are those of a checkpoint or of the starting model.
                self._evaluation.cancel()
                await self._save_if_possible()
                raise
            admitting.cancel()
            await self._finish()
            watching.cancel()
            minding.cancel()

    async def _steps(self) -> None:
        try:
            while self.step < self._recipe.train.steps:
                await self._one_step()
        except _TimeIsUp:
            limit = f"train.max_hours = {self._recipe.train.max_hours:g}"
            if not self.step:
                raise self._too_short() from None
            self._store.alert("time", f"{limit} ended the training after step {self.step}. Raise it to go on.")

    async def _enforce_time_limit(self) -> None:
        """Neither a pause nor the first evaluation, whose length is unknown, may outlast the limit."""
        context = self._context
        while True:
            await asyncio.sleep(0.5)
            if context.time_limit.spent and not self.step:
                raise self._too_short()
            if context.controller.clock.frozen and self._time_is_up() and not context.disk.low():
                self._store.event("run", f"{context.controller.resume('')} train.max_hours is nearly spent.")

    def _time_is_up(self) -> bool:
        return self._context.time_limit.is_up(self._context.health.durations, evaluating=not self._evaluation.done())

    def _too_short(self) -> InfraError:
        cause = f"train.max_hours = {self._recipe.train.max_hours:g} was too short for one step."
        return InfraError(cause, "Raise it, and resume.")

    async def _finish(self) -> None:
        await self._await_evaluation()
        await self._save(export=self._worker_exports)
        with self._phase("evaluation", "Evaluating the trained model"):
            await unless_stopped(evaluate(self._context, self._dispatcher, self.step), self._context.stop)

    async def _one_step(self) -> None:
        step, began = self.step + 1, time.time()
        with self._phase("play", f"Playing episodes for step {step}"):
            groups, spare = await self._while_idle(self._next_batch())
        batched, metrics = time.time(), {}
        # Joining the turns of long episodes takes seconds.
        order = await asyncio.to_thread(build_batch, step, groups, self._recipe)
        if order:
            with self._phase("train", f"Training step {step}"):
                metrics = await self._link.train(order)
            if not all(math.isfinite(metrics.get(name, 0)) for name in ("loss", "grad_norm")):
                raise TrainerFailure(NOT_FINITE)
            if step == 1:
                self._context.pilot.trained(time.time() - batched)
        if self._context.pilot.alone:
            raise Stopped
        await self._await_evaluation()
        with self._engine.holding(), self._phase("update", f"Sending the weights of step {step} to the engine"):
            self._weight_version = await self._link.update(step) if order else self._weight_version
            self._engine.now_serving(step, self._weight_version)
        self.step = step
        self._scheduler.now_at(step)
        trained = {segment.group for segment in order.segments} if order else ()
        counts = episode_metrics(step, [*groups, *spare]) | {
            "replaced_groups": len(spare),
            "trained_groups": len(trained),
        }
        self._store.add_step(step, [*groups, *spare], metrics | counts, began, batched)
        figures = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        _log.info("Step %d: %s", step, figures or "no episode did better or worse than its group, or all were masked")
        self._context.health.after_step()
        if step < self._recipe.train.steps:
            # Any checkpoint that is evaluated may turn out to be the best.
            if not step % self._recipe.train.save_every or is_scheduled(self._context, step):
                await self._save()
            self._begin_evaluation()

    async def _next_batch(self) -> tuple[list[Group], list[Group]]:
        """The groups to train, and those that gave up their places to them."""
        context, groups = self._context, await self._scheduler.next_batch()
        while context.pilot.wanted and not self.step:
            if cause := await context.pilot.judge(groups, context.check):
                if context.pilot.alone and as_finding(cause):
                    raise Stopped
                context.health.found(as_finding(cause))
            else:
                self._scheduler.replace(groups)
                groups = await self._scheduler.next_batch()
        await context.controller.clock.going()
        return groups, self._scheduler.take_spare()

    async def _while_idle(self, work: Awaitable[_T]) -> _T:
        """The trainer has nothing to do meanwhile, so this is when it saves on request."""
        context, waiting = self._context, asyncio.ensure_future(work)
        try:
            while True:
                if context.stop.is_set():
                    raise Stopped
                if self._time_is_up():
                    raise _TimeIsUp
                if context.controller.save_wanted.is_set():
                    context.controller.save_wanted.clear()
                    await self._save_if_possible()
                elif waiting.done():
                    return waiting.result()
                await asyncio.wait([waiting], timeout=0.1)
        finally:
            if not waiting.cancel():
                with suppress(Exception):
                    waiting.result()

    def _begin_evaluation(self) -> None:
        due = is_scheduled(self._context, self.step)
        self._evaluation = self._tasks.create_task(self._evaluate(self.step) if due else asyncio.sleep(0))

    async def _evaluate(self, step: int) -> None:
        """The first evaluation waits for the pilot, so a hopeless run pauses without it. Step 1's weights wait too."""
        context = self._context
        if context.pilot.wanted and not step:
            # The held-out tasks are admitted meanwhile, once the scheduler has asked for the pilot's.
            await asyncio.sleep(0)
            context.task_queue.expect(context.held_out)
            await context.pilot.first_sign()
            await context.controller.clock.going()
        await evaluate(context, self._dispatcher, step)

    async def _await_evaluation(self) -> None:
        if not self._evaluation.done():
            with self._phase("evaluation", evaluation_activity(self.step)):
                await unless_stopped(asyncio.shield(self._evaluation), self._context.stop)

    async def _save_if_possible(self) -> None:
        if self.step > self._saved:
            if self._context.disk.holds(size_of_next(self._context.folder)):
                await self._write(export=False)
            else:
                self._store.alert("disk_full", f"The disk has no room for a checkpoint of step {self.step}.")

    async def _save(self, export: bool = False) -> None:
        """Pauses the run until the disk has room."""
        context = self._context
        context.disk.wanted = size_of_next(context.folder) if self.step > self._saved else 0
        try:
            while context.disk.low() and not (context.disk.holds(context.disk.wanted) and not export):
                context.disk.check()
                await unless_stopped(context.controller.clock.going(), context.stop)
        finally:
            context.disk.wanted = 0
        await self._write(export)

    async def _write(self, export: bool) -> None:
        with self._phase("save", "Writing the model" if export else f"Saving step {self.step}"):
            self._store.flush()
            await self._link.save(self.step, export)
        self._saved = self.step
        self._store.set(checkpoint_step=self.step)
        if export:
            self._store.set(exported_step=self.step)
        self._store.event("checkpoint", f"Saved step {self.step}.")
        _log.info("Saved step %d", self.step)
