"""A run from set-up to its ending, which is always recorded with its cause."""

import asyncio
import json
import logging
import os
import signal
from contextlib import AsyncExitStack, suppress
from functools import partial

from appliance.errors import ApplianceError, Interrupted, UserError, first_cause
from appliance.evaluation.run_migration import complete_settings
from appliance.gateway.clients.engine import EngineClient
from appliance.grading.admission import Admission, Decision
from appliance.health.disk import DiskMonitor
from appliance.health.monitor import HealthMonitor
from appliance.health.pilot_check import Pilot
from appliance.machine.detect import this_machine
from appliance.planning import make_plan
from appliance.recipe.loading import load_recipe
from appliance.records import RunState, Task
from appliance.report.reporters import run_reporters
from appliance.report.webhook import Webhook
from appliance.rollout.dispatcher import Dispatcher
from appliance.rollout.policy import EnginePolicy
from appliance.rollout.task_queue import AdmissionQueue
from appliance.sandbox.scratch import make_private
from appliance.store.browser import Browser
from appliance.store.damage import damage_error
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.supervisor.context import RunContext
from appliance.supervisor.control_socket import Action, serve_control_socket
from appliance.supervisor.controller import RunController
from appliance.supervisor.heartbeat import HeartbeatWriter, write_heartbeats
from appliance.supervisor.image_prefetch import prefetch_images
from appliance.supervisor.launch import secrets_given
from appliance.supervisor.orphans import reap, run_tag_of
from appliance.supervisor.restarts import TrainerRestarter
from appliance.supervisor.setup import RunSetup, note, setup_titles
from appliance.supervisor.stop import Stopped, unless_stopped
from appliance.supervisor.time_limit import TimeLimit
from appliance.trainers.base import Plan
from appliance.trainers.export import export_checkpoint
from appliance.utils import run_tag
from appliance.utils.files import raise_open_file_limit, remove_tree
from appliance.utils.memory import collect_rarely
from appliance.utils.text import without_credentials
from appliance.utils.versions import versions

_log = logging.getLogger(__name__)


def main(folder: RunFolder, lock: int, only_pilot: bool = False) -> None:
    # The lock must end with us, and not live on in a child.
    os.set_inheritable(lock, False)
    os.environ[run_tag.VARIABLE] = run_tag_of(folder)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("appliance").setLevel(logging.INFO)
    raise_open_file_limit()
    status = asyncio.new_event_loop().run_until_complete(_Supervisor(folder, only_pilot).supervise())
    # A download that was stopped may still be busy in its thread.
    os._exit(status)


class _Supervisor:
    def __init__(self, folder: RunFolder, only_pilot: bool) -> None:
        self._folder = folder
        self._plan: Plan = make_plan(load_recipe(str(folder.recipe)), this_machine(), folder)
        self._recipe = self._plan.recipe
        self._store = Writer(folder.store)
        self._stop = asyncio.Event()
        self._actions: dict[str, Action] = {"stop": self._ask_to_stop}
        self._disk = DiskMonitor(folder, self._recipe.health.min_free_gib)
        self._store.make_room = self._disk.make_room
        self._store.set(secrets_given=" ".join(secrets_given()))
        self._webhook = Webhook(folder.name, self._store)
        self._time_limit = TimeLimit(self._plan, self._store)
        self._pilot = Pilot(self._recipe, self._store, only_pilot)

    async def supervise(self) -> int:
        folder, store = self._folder, self._store
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: store.event("operator", self._ask_to_stop(""))
            )
        complete_settings(store)
        store.set(recipe=folder.recipe.read_text(), paused_for="")
        store.begin_run(setup_titles(self._plan), self._recipe.train.steps)
        state, message, status = RunState.FINISHED, "", 0
        async with AsyncExitStack() as last:
            try:
                self._reaped(await asyncio.to_thread(reap, run_tag_of(folder)), "processes")
                await last.enter_async_context(run_reporters(self._recipe, folder, store))
                remove_tree(folder.scratch)
                folder.scratch.mkdir()
                make_private(folder.scratch)
                await self._run()
            except Exception as error:
                cause = damage_error(first_cause(error), folder.store) or first_cause(error)
                self._pilot.failed(cause)
                state, message, status = _ending(cause)
            remove_tree(folder.scratch)
            self._disk.release()
            _log.log(logging.ERROR if status else logging.INFO, "The run %s. %s", state, message)
            if state != RunState.STOPPED:
                self._webhook.tell(state, "", message)
            await self._webhook.close()
            store.set(seconds_used=self._time_limit.used, paused_for="")
            store.end_run(state, message, status)
        store.close()
        return status

    async def _run(self) -> None:
        plan, folder, store = self._plan, self._folder, self._store
        note(store, "plan", plan.notes)
        # Ray decides what this node does in a cluster.
        roles = ((), ()) if plan.recipe.cluster.train_nodes else (plan.train_gpus, plan.serve_gpus)
        store.set(gpus=json.dumps({"train": roles[0], "serve": roles[1]}), versions="\n".join(versions()))
        async with (
            serve_control_socket(folder, self._actions, store),
            write_heartbeats(folder, store, self._time_limit) as heart,
            AsyncExitStack() as stack,
        ):
            setup = RunSetup(plan, folder, store, self._disk.guard, stack)
            await unless_stopped(setup.run(), self._stop)
            note(store, "tasks", setup.tasks.notes)
            store.set(model_folder=str(setup.model), model_name=self._recipe.model.name)
            runtime = setup.harness.runtime
            self._reaped(await runtime.remove_leftovers(), "containers")
            if storage := await runtime.outside_storage():
                self._disk.places.append(storage)
            images = prefetch_images(self._recipe, setup.tasks, runtime, store)
            first_image = await unless_stopped(stack.enter_async_context(images), self._stop)
            await self._train(setup, heart, first_image)
        if not plan.worker_exports:
            await unless_stopped(_export(folder, store), self._stop)

    async def _train(self, setup: RunSetup, heartbeat: HeartbeatWriter, first_image: asyncio.Event) -> None:
        recipe = self._recipe
        store = self._store
        disk = self._disk

        async def decide(admission: Admission, task: Task) -> Decision:
            while True:
                await controller.clock.going()
                with suppress(Interrupted), disk.guard():
                    return await admission.decide(task, warm=True)

        def dispatcher_for(engine: EngineClient) -> Dispatcher:
            heartbeat.watch(engine, controller.running)
            policy = EnginePolicy(engine, setup.template)
            return setup.harness.dispatcher(policy, store, running=controller.running, clock=controller.clock)

        runs = recipe.tasks.admission_runs
        task_queue = AdmissionQueue(
            decide=partial(decide, setup.harness.admission(runs)),
            alert=lambda rule, text: note(store, rule, [text]),
            set_aside=store.set_aside,
        )
        controller = RunController(setup.tasks.train, task_queue, store, disk, holds_gpus=bool(self._plan.train_gpus))
        disk.keep_reserve()
        with Browser(self._folder) as history, controller.offered(self._actions):
            health = HealthMonitor(recipe, store, history, controller, disk, self._webhook)
            context = RunContext(
                recipe=recipe,
                folder=self._folder,
                store=store,
                stop=self._stop,
                tasks=setup.tasks.train,
                held_out=setup.tasks.held_out,
                task_digests=setup.task_digests,
                conditions=setup.conditions,
                task_queue=task_queue,
                check=partial(decide, setup.harness.admission(runs or 1)),
                controller=controller,
                health=health,
                disk=disk,
                pilot=self._pilot,
                time_limit=self._time_limit,
            )
            try:
                async with asyncio.TaskGroup() as tasks:
                    monitoring = tasks.create_task(health.run())
                    collecting = tasks.create_task(collect_rarely())
                    await TrainerRestarter(context, self._plan, setup.model, dispatcher_for).run(first_image)
                    monitoring.cancel()
                    collecting.cancel()
            finally:
                task_queue.close()

    def _reaped(self, count: int, what: str) -> None:
        if count:
            _log.info("Ended %d %s that the last supervisor left", count, what)
            self._store.event("run", f"Ended {count} {what} that the last supervisor left.")

    def _ask_to_stop(self, _target: str) -> str:
        self._stop.set()
        return "Stopping: the step being trained is finished and saved."


async def _export(folder: RunFolder, store: Writer) -> None:
    """Write the final model for a trainer whose worker does not. The GPUs are free by now."""
    store.set(activity="Writing the model")
    await asyncio.to_thread(export_checkpoint, folder, None, folder.path / "model", lambda *_: None)
    store.set(exported_step=int(store.get("checkpoint_step") or 0) or None)


def _ending(error: BaseException) -> tuple[RunState, str, int]:
    if isinstance(error, Stopped):
        return RunState.STOPPED, "", 0
    if isinstance(error, ApplianceError):
        return RunState.FAILED, without_credentials(str(error)), 2 if isinstance(error, UserError) else 1
    _log.error("Unexpected error", exc_info=error)
    return RunState.FAILED, f"{type(error).__name__}: {error}\n`appliance logs` has the traceback.", 1
