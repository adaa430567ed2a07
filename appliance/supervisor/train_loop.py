"""The train loop: from the step that a trainer has restored, step by step, to the export and the last evaluation.

The scheduler plays episodes in the background all the while, and so does an evaluation that is due. The engine's
weights change only in `_update_weights`, which waits for that evaluation.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from appliance.errors import EngineError, InfraError
from appliance.export.run_model import describe_model
from appliance.gateway.clients.engine import EngineClient
from appliance.health.metrics import episode_metrics
from appliance.health.pilot_check import verdict_finding
from appliance.records import Group
from appliance.rollout.advantages import build_batch
from appliance.rollout.dispatcher import Dispatcher
from appliance.rollout.distillation import divergence
from appliance.supervisor.context import RunContext
from appliance.supervisor.resume import resume_scheduler
from appliance.supervisor.scheduled_eval import evaluate, evaluation_activity, is_evaluation_due
from appliance.supervisor.stop import Stopped, unless_stopped
from appliance.trainers.base import Plan
from appliance.trainers.checkpoints import next_checkpoint_bytes
from appliance.trainers.handle import Hello, TrainerFailure, TrainerHandle
from appliance.trainers.protocol import NOT_FINITE, Command

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class _TimeIsUp(Exception):
    """Training must end now, so that the run can finish within `train.max_hours`."""


class TrainLoop:
    """Trains with one trainer process, and decides when to save and to evaluate."""

    def __init__(
        self,
        context: RunContext,
        engine: EngineClient,
        dispatcher: Dispatcher,
        trainer: TrainerHandle,
        hello: Hello,
        plan: Plan,
    ) -> None:
        self._context = context
        self._recipe = context.recipe
        self._store = context.store
        self._health = context.health
        self._engine = engine
        self._dispatcher = dispatcher
        self._trainer = trainer
        self._plan = plan
        self.step = hello.step
        """The last step that is done, whose weights the engine serves."""
        self._saved_step = hello.step
        self._weight_version = hello.weight_version
        self._engine.now_serving(hello.step, hello.weight_version)
        context.pilot.forget_failures()
        self._scheduler = resume_scheduler(context, dispatcher, hello.step)

    async def run(self) -> None:
        """Train to the last step, then save and evaluate. An early end saves too, unless the trainer has died."""
        async with asyncio.TaskGroup() as self._background:
            watching_trainer = self._background.create_task(self._trainer.failure())
            self._start_evaluation_if_due()
            watching_time = self._background.create_task(self._enforce_time_limit())
            admitting = self._background.create_task(self._scheduler.admit())
            try:
                await self._run_steps()
            except (TrainerFailure, EngineError):
                raise
            except (Stopped, InfraError):
                admitting.cancel()
                # Nothing is lost with an evaluation: its weights are a checkpoint's, or the starting model's.
                self._evaluation.cancel()
                await self._save_if_room()
                raise
            admitting.cancel()
            await self._finish()
            watching_trainer.cancel()
            watching_time.cancel()

    # Steps

    async def _run_steps(self) -> None:
        try:
            while self.step < self._recipe.train.steps:
                await self._run_step(self.step + 1)
        except _TimeIsUp:
            if not self.step:
                raise self._limit_too_short_error() from None
            limit = f"train.max_hours = {self._recipe.train.max_hours:g}"
            self._store.alert("time", f"{limit} ended the training after step {self.step}. Raise it to go on.")

    async def _run_step(self, step: int) -> None:
        began = time.time()
        with self._health.phase("play", f"Playing episodes for step {step}"):
            groups, filtered = await self._idle_until(self._next_batch())
        teacher_metrics = await self._ask_teacher(step, groups)
        batched = time.time()

        # Joining the turns of long episodes takes seconds.
        batch = await asyncio.to_thread(build_batch, step, groups, self._recipe)
        metrics: dict[str, float] = {}
        if batch:
            if self._plan.evaluates_before_training:
                await self._wait_for_evaluation()
            training_began = time.time()
            metrics = await self._train_on(batch)
            if step == 1:
                self._context.pilot.record_train_time(time.time() - training_began)
        if self._context.pilot.only_pilot:
            raise Stopped
        await self._update_weights(step, changed=batch is not None)

        metrics |= teacher_metrics
        used_groups = groups + filtered
        counts = episode_metrics(step, used_groups)
        counts["replaced_groups"] = len(filtered)
        counts["trained_groups"] = len({sample.group for sample in batch.segments}) if batch else 0
        self._store.add_step(step, used_groups, metrics | counts, began=began, batched=batched)
        summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        _log.info("Step %d: %s", step, summary or "no episode did better or worse than its group, or all were masked")
        self._health.check_step()

        if step < self._recipe.train.steps:
            # Any step that is evaluated may turn out to be the best, so it needs a checkpoint.
            if step % self._recipe.train.save_every == 0 or is_evaluation_due(self._context, step):
                await self._save()
            self._start_evaluation_if_due()

    async def _next_batch(self) -> tuple[list[Group], list[Group]]:
        """Return the groups to train on, and those that were filtered out. The first batch waits for the pilot."""
        context = self._context
        groups = await self._scheduler.next_batch()
        while context.pilot.pending and not self.step:
            verdict = await context.pilot.judge(groups, context.check_task)
            if verdict is None:
                self._scheduler.filter_batch(groups)
                groups = await self._scheduler.next_batch()
            elif finding := verdict_finding(verdict):
                if context.pilot.only_pilot:
                    raise Stopped
                self._health.report(finding)
        await context.controller.clock.wait_until_running()
        return groups, self._scheduler.take_filtered()

    async def _ask_teacher(self, step: int, groups: list[Group]) -> dict[str, float]:
        """Wait until the teacher, if there is one, has scored the groups. Returns the step's metric of that."""
        teacher = self._context.teacher
        if not teacher:
            return {}
        with self._health.phase("teacher", f"Waiting for the teacher's logprobs for step {step}"):
            await self._idle_until(teacher.wait_for(groups))
        measured = await asyncio.to_thread(divergence, groups)
        return {"teacher_kl": measured.value} if measured else {}

    async def _idle_until(self, work: Awaitable[_T]) -> _T:
        """Await `work`. The trainer is idle meanwhile, so this is where the run stops, or saves on request."""
        context = self._context
        working = asyncio.ensure_future(work)
        try:
            while True:
                if context.stop.is_set():
                    raise Stopped
                if self._must_finish():
                    raise _TimeIsUp
                if context.controller.save_requested.is_set():
                    context.controller.save_requested.clear()
                    await self._save_if_room()
                elif working.done():
                    return working.result()
                await asyncio.wait([working], timeout=0.1)
        finally:
            if not working.cancel():
                # Asyncio would log an exception that nobody has asked for.
                with suppress(Exception):
                    working.result()

    async def _train_on(self, batch: Command) -> dict[str, float]:
        """Have the trainer train one step, and return its metrics."""
        with self._health.phase("train", f"Training step {batch.step}"):
            metrics = await self._trainer.train(batch)
        if not all(math.isfinite(metrics.get(name, 0)) for name in ("loss", "grad_norm")):
            raise TrainerFailure(NOT_FINITE)
        return metrics

    async def _update_weights(self, step: int, changed: bool) -> None:
        """Make the engine serve `step`. A step with nothing to learn has not `changed` the weights, and sends none."""
        await self._wait_for_evaluation()
        with (
            self._engine.hold_requests(),
            self._health.phase("update", f"Sending the weights of step {step} to the engine"),
        ):
            if changed:
                self._weight_version = await self._trainer.update(step)
            self._engine.now_serving(step, self._weight_version)
        self.step = step
        self._scheduler.set_version(step)

    async def _finish(self) -> None:
        await self._wait_for_evaluation()
        await self._save(export=self._plan.worker_exports)
        with self._health.phase("evaluation", "Evaluating the trained model"):
            await unless_stopped(evaluate(self._context, self._dispatcher, self.step), self._context.stop)
        if self._plan.worker_exports:
            # The card gains the last score.
            await self._describe_model()

    async def _describe_model(self) -> list[str]:
        """Give the model that the worker wrote its chat template and its card. Returns any warning."""
        run = self._context.folder
        return await asyncio.to_thread(describe_model, run.path / "model", run, self._recipe, self.step, notes=[])

    # Evaluations

    def _start_evaluation_if_due(self) -> None:
        if is_evaluation_due(self._context, self.step):
            self._evaluation = self._background.create_task(self._evaluate(self.step))
        else:
            self._evaluation = self._background.create_task(asyncio.sleep(0))

    async def _evaluate(self, step: int) -> None:
        """Evaluate `step`. The first evaluation waits for the pilot, so that a hopeless run pauses without it."""
        context = self._context
        if context.pilot.pending and not step and not self._store.evaluated_steps():
            # The held-out tasks are admitted meanwhile, once the scheduler has asked for the pilot's.
            await asyncio.sleep(0)
            context.task_queue.check_ahead(context.held_out)
            await context.pilot.wait_for_signal()
            await context.controller.clock.wait_until_running()
        await evaluate(context, self._dispatcher, step)

    async def _wait_for_evaluation(self) -> None:
        if not self._evaluation.done():
            with self._health.phase("evaluation", evaluation_activity(self.step)):
                await unless_stopped(asyncio.shield(self._evaluation), self._context.stop)

    # Checkpoints

    async def _save_if_room(self) -> None:
        """Save the current step if it is not saved yet. If the disk has no room, raise an alert and go on."""
        if self.step <= self._saved_step:
            return
        await self._context.task_queue.images.make_room(for_checkpoint=True)
        if self._context.disk.has_room_for(next_checkpoint_bytes(self._context.folder)):
            await self._write_checkpoint(export=False)
        else:
            self._store.alert("disk_full", f"The disk has no room for a checkpoint of step {self.step}.")

    async def _save(self, export: bool = False) -> None:
        """Save the current step, and with `export` write the model too. The run is paused until the disk has room."""
        context = self._context
        disk = context.disk
        await context.task_queue.images.make_room(for_checkpoint=True)
        disk.checkpoint_bytes = next_checkpoint_bytes(context.folder) if self.step > self._saved_step else 0
        try:
            # A checkpoint alone may use up the space that health.min_free_gib keeps free. An export may not.
            while disk.shortage() and (export or not disk.has_room_for(disk.checkpoint_bytes)):
                disk.check()
                await unless_stopped(context.controller.clock.wait_until_running(), context.stop)
        finally:
            disk.checkpoint_bytes = 0
        await self._write_checkpoint(export)

    async def _write_checkpoint(self, export: bool) -> None:
        with self._health.phase("save", "Writing the model" if export else f"Saving step {self.step}"):
            self._store.flush()
            await self._trainer.save(self.step, export)
        self._saved_step = self.step
        self._store.set(checkpoint_step=self.step)
        if export:
            for warning in await self._describe_model():
                self._store.alert("export", warning)
            self._store.set(exported_step=self.step)
        self._store.add_event("checkpoint", f"Saved step {self.step}.")
        _log.info("Saved step %d", self.step)

    # The time limit

    async def _enforce_time_limit(self) -> None:
        """Keep a pause, and the first evaluation, whose length is unknown, from outlasting `train.max_hours`."""
        context = self._context
        while True:
            await asyncio.sleep(0.5)
            if context.time_limit.is_spent and not self.step:
                raise self._limit_too_short_error()
            if context.controller.clock.frozen and self._must_finish() and not context.disk.shortage():
                answer = context.controller.resume()
                self._store.add_event("run", f"{answer} train.max_hours is nearly spent.")

    def _must_finish(self) -> bool:
        return self._context.time_limit.must_finish(self._health.durations, evaluating=not self._evaluation.done())

    def _limit_too_short_error(self) -> InfraError:
        cause = f"train.max_hours = {self._recipe.train.max_hours:g} was too short for one step."
        return InfraError(cause, "Raise it, and resume.")
