"""Keeps a trainer under a run: when one dies, the next goes on from the last checkpoint."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from appliance.errors import ApplianceError, EngineError, InfraError, first_cause
from appliance.gateway.clients.engine import EngineClient, connect_engine
from appliance.health.rules import non_finite
from appliance.records import RunState
from appliance.rollout.dispatcher import Dispatcher
from appliance.store.base_model import refuse_other_weights
from appliance.supervisor.context import RunContext
from appliance.supervisor.recovery import lost_steps, recover_checkpoint, set_aside_voided
from appliance.supervisor.scheduled_eval import is_scheduled
from appliance.supervisor.setup import TRAINER_STEP, TRAINER_TITLE, note, setup_step
from appliance.supervisor.stop import Stopped, unless_stopped
from appliance.supervisor.train_loop import TrainLoop
from appliance.trainers.base import Plan
from appliance.trainers.checkpoints import set_aside_damaged
from appliance.trainers.handle import TrainerFailure, TrainerKilled
from appliance.trainers.process import running_trainer
from appliance.trainers.protocol import NOT_FINITE

_log = logging.getLogger(__name__)


class TrainerRestarter:
    def __init__(
        self, context: RunContext, plan: Plan, model: Path, dispatcher_for: Callable[[EngineClient], Dispatcher]
    ) -> None:
        self._context, self._store = context, context.store
        self._plan = plan
        self._model = model
        self._dispatcher_for = dispatcher_for
        self._training: TrainLoop | None = None
        self._deaths = 0
        self._died_with: list[Path] = []

    async def run(self, first_image: asyncio.Event) -> None:
        while True:
            try:
                return await self._with_one_trainer(first_image)
            except Exception as error:
                # A trainer that could not even start will not start next time either.
                known = (TrainerFailure, EngineError) if self._training else TrainerKilled
                if not isinstance(cause := first_cause(error), known):
                    raise
                self._store.cancel_unfinished()
                self._died(cause)

    async def _with_one_trainer(self, first_image: asyncio.Event) -> None:
        context, store = self._context, self._store
        context.disk.check()
        if context.disk.low():
            await unless_stopped(context.controller.clock.going(), context.stop)
        note(store, "checkpoint", set_aside_damaged(context.folder))
        note(store, "checkpoint", recover_checkpoint(context.folder))
        # Each trainer reads the model's folder anew.
        await unless_stopped(asyncio.to_thread(refuse_other_weights, context.folder, self._model), context.stop)
        async with AsyncExitStack() as stack:
            with setup_step(store, TRAINER_STEP, TRAINER_TITLE):
                link = await stack.enter_async_context(running_trainer(self._plan, self._model, context.folder))
                # A trainer takes long to start, and leaves cores idle meanwhile. Images come in their own order.
                if is_scheduled(context, 0) and not context.folder.checkpoints():
                    context.task_queue.expect([task for task in context.held_out if not task.image])
                hello = await unless_stopped(link.hello(), context.stop)
            note(store, "trainer", hello.notes)
            _log.info("The trainer is ready at step %d", hello.step)
            note(store, "resume", set_aside_voided(context.folder, store, hello.step))
            if not self._training:
                # After a trainer's death, the alert of the restart has said so.
                note(store, "resume", lost_steps(store, hello.step))
            await unless_stopped(first_image.wait(), context.stop)
            store.set(state=RunState.PAUSED if context.controller.clock.frozen else RunState.RUNNING)
            engine = connect_engine(self._plan.engine, hello.engine)
            stack.push_async_callback(engine.close)
            if not self._training:
                context.controller.resumed_at = hello.step
            self._training = TrainLoop(
                context=context,
                engine=engine,
                dispatcher=self._dispatcher_for(engine),
                link=link,
                hello=hello,
                worker_exports=self._plan.worker_exports,
            )
            await self._training.run()

    def _died(self, error: ApplianceError) -> None:
        context, allowed = self._context, self._context.recipe.train.restarts
        if context.stop.is_set():
            raise Stopped
        if (newest := context.folder.checkpoints()[-1:]) != self._died_with:
            self._deaths, self._died_with = 0, newest
        self._store.set(activity="Starting the trainer again")
        if error.cause == NOT_FINITE and self._training:
            context.health.found(non_finite(self._training.step + 1, {"grad_norm": math.nan}, context.recipe))
            if context.recipe.health.pause:
                return
        if context.disk.low():
            return
        if (deaths := self._deaths + 1) > allowed:
            again = f" It had been started again {allowed} times, which is train.restarts." if allowed else ""
            resume = f"`appliance resume {context.folder.name}` goes on from the last checkpoint."
            raise InfraError(error.cause + again, f"{error.fix} {resume}".strip())
        self._deaths = deaths
        origin = f"the checkpoint {newest[0].name}" if newest else "the beginning"
        evidence = f"{error.cause} It starts again from {origin} (restart {deaths} of {allowed})."
        _log.warning("%s", evidence)
        self._store.alert("restart", f"{evidence}\nFix: {error.fix or 'See `appliance logs --trainer`.'}")
