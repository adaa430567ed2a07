"""A run from set-up to its ending, which is always recorded with its cause."""

import asyncio
import json
import logging
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from appliance import owner
from appliance.errors import ApplianceError, Interrupted, UserError, first_cause
from appliance.export.exporting import export_checkpoint
from appliance.gateway.engine import Engine
from appliance.grading.admission import Admission, Decision
from appliance.grading.grader import Grader
from appliance.machine.detect import this_machine
from appliance.memory import collect_rarely
from appliance.plan.plan import Plan
from appliance.provision.sandbox import cores_of
from appliance.recipe.loading import load_recipe
from appliance.records import RunState, Task
from appliance.rollout.episode import Player
from appliance.rollout.gate import Gate
from appliance.sandbox.containers import ContainerRuntime
from appliance.sandbox.docker import Docker
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.scratch import closed
from appliance.sandbox.workspace import remove_tree
from appliance.store.browsing import Browser
from appliance.store.damage import explained
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.supervisor.control import Action, listening
from appliance.supervisor.course import Course
from appliance.supervisor.disk import Disk
from appliance.supervisor.heart import Heart, beating
from appliance.supervisor.launching import secrets_given
from appliance.supervisor.migration import complete_settings
from appliance.supervisor.orphans import mark_of, reap
from appliance.supervisor.piloting import Pilot
from appliance.supervisor.planning import planned
from appliance.supervisor.pulling import pulling
from appliance.supervisor.reporting import reporting
from appliance.supervisor.restarts import Restarts
from appliance.supervisor.setup import Parts, note, set_up
from appliance.supervisor.steering import Steering
from appliance.supervisor.stopping import Stopped, unless_stopped
from appliance.supervisor.time_limit import TimeLimit
from appliance.supervisor.warden import Warden
from appliance.supervisor.webhook import Webhook
from appliance.text import without_credentials
from appliance.versions import versions

_log = logging.getLogger(__name__)


def main(folder: RunFolder, lock: int, only_pilot: bool = False) -> None:
    # The lock must end with us, and not live on in a child.
    os.set_inheritable(lock, False)
    os.environ[owner.VARIABLE] = mark_of(folder)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("appliance").setLevel(logging.INFO)
    # Each episode holds a few pipes, and the usual limit is 1024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    status = asyncio.new_event_loop().run_until_complete(_Supervisor(folder, only_pilot).supervise())
    # A download that was stopped may still be busy in its thread.
    os._exit(status)


class _Supervisor:
    def __init__(self, folder: RunFolder, only_pilot: bool) -> None:
        self._folder = folder
        self._plan: Plan = planned(load_recipe(str(folder.recipe)), this_machine(), folder)
        self._recipe = self._plan.recipe
        self._store = Writer(folder.store)
        self._stop = asyncio.Event()
        self._actions: dict[str, Action] = {"stop": self._ask_to_stop}
        self._disk = Disk(folder, self._recipe.health.min_free_gib)
        self._store.make_room = self._disk.make_room
        self._store.set(secrets_given=" ".join(secrets_given()))
        self._webhook = Webhook(folder.name, self._store)
        self._time_limit = TimeLimit(self._recipe, self._store)
        self._pilot = Pilot(self._recipe, self._store, only_pilot)

    async def supervise(self) -> int:
        folder, store = self._folder, self._store
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: store.event("operator", self._ask_to_stop(""))
            )
        complete_settings(store)
        store.set(recipe=folder.recipe.read_text(), paused_for="")
        store.begin_run(self._plan.setup, self._recipe.train.steps)
        state, message, status = RunState.FINISHED, "", 0
        async with AsyncExitStack() as last:
            try:
                self._reaped(await asyncio.to_thread(reap, mark_of(folder)), "processes")
                await last.enter_async_context(reporting(self._recipe, folder, store))
                remove_tree(folder.scratch)
                folder.scratch.mkdir()
                closed(folder.scratch)
                await self._run()
            except Exception as error:
                cause = explained(first_cause(error), folder.store) or first_cause(error)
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
            listening(folder, self._actions, store),
            beating(folder, store, self._time_limit) as heart,
            AsyncExitStack() as stack,
        ):
            parts = await unless_stopped(set_up(plan, folder, store, stack), self._stop)
            note(store, "tasks", parts.tasks.notes)
            note(store, "machine", parts.notes)
            store.set(model_folder=str(parts.model), model_name=self._recipe.model.name)
            await self._adopt_containers(parts.runtime)
            images = pulling(self._recipe, parts.tasks, parts.runtime, store)
            first_image = await unless_stopped(stack.enter_async_context(images), self._stop)
            await self._train(parts, heart, first_image)
        if plan.trainer == "slime":
            await unless_stopped(_export(folder, store), self._stop)

    async def _train(self, parts: Parts, heart: Heart, first_image: asyncio.Event) -> None:
        recipe, store, disk = self._recipe, self._store, self._disk
        grader = Grader(parts.runtime, disk.guard)

        async def decided(admission: Admission, task: Task) -> Decision:
            while True:
                await steering.clock.going()
                with suppress(Interrupted), disk.guard():
                    return await admission.decide(task, warm=True)

        def admission(runs: int) -> Callable[[Task], Awaitable[Decision]]:
            return partial(decided, Admission(grader, recipe.sandbox, runs, parallel=cores_of(parts.runtime)))

        def player_for(engine: Engine) -> Player:
            heart.player = Player(
                recipe, parts.agent, grader, engine, parts.template, store, steering.running, steering.clock
            )
            return heart.player

        runs, shelf = recipe.tasks.admission_runs, parts.tasks.train
        gate = Gate(admission(runs), lambda rule, text: note(store, rule, [text]), store.set_aside)
        steering = Steering(shelf, gate, store, disk, holds_gpus=bool(self._plan.train_gpus))
        disk.keep_reserve()
        with Browser(self._folder) as history, steering.offered(self._actions):
            warden = Warden(recipe, store, history, steering, disk, self._webhook)
            course = Course(
                recipe=recipe,
                folder=self._folder,
                store=store,
                stop=self._stop,
                tasks=shelf,
                held_out=parts.tasks.held_out,
                task_digests=parts.task_digests,
                conditions=parts.conditions,
                gate=gate,
                check=admission(runs or 1),
                steering=steering,
                warden=warden,
                disk=disk,
                pilot=self._pilot,
                time_limit=self._time_limit,
            )
            try:
                async with asyncio.TaskGroup() as tasks:
                    patrol, collecting = tasks.create_task(warden.patrol()), tasks.create_task(collect_rarely())
                    await Restarts(course, self._plan, parts.model, player_for).run(first_image)
                    patrol.cancel()
                    collecting.cancel()
            finally:
                gate.close()

    async def _adopt_containers(self, runtime: Runtime) -> None:
        """A daemon's containers are no children of ours, and its disk may be another."""
        if isinstance(runtime, ContainerRuntime) and isinstance(runtime.launcher, Docker):
            self._reaped(await runtime.launcher.remove_ours(), "containers")
            self._disk.places.append(Path(await runtime.launcher.storage()))

    def _reaped(self, count: int, what: str) -> None:
        if count:
            _log.info("Ended %d %s that the last supervisor left", count, what)
            self._store.event("run", f"Ended {count} {what} that the last supervisor left.")

    def _ask_to_stop(self, _target: str) -> str:
        self._stop.set()
        return "Stopping: the step being trained is finished and saved."


async def _export(folder: RunFolder, store: Writer) -> None:
    """Slime's exporter is a program of its own, and runs once the GPUs are free."""
    store.set(activity="Writing the model")
    await asyncio.to_thread(export_checkpoint, folder, None, folder.path / "model", lambda *_: None)
    store.set(exported_step=store.get("checkpoint_step"))


def _ending(error: BaseException) -> tuple[RunState, str, int]:
    if isinstance(error, Stopped):
        return RunState.STOPPED, "", 0
    if isinstance(error, ApplianceError):
        return RunState.FAILED, without_credentials(str(error)), 2 if isinstance(error, UserError) else 1
    _log.error("Unexpected error", exc_info=error)
    return RunState.FAILED, f"{type(error).__name__}: {error}\n`appliance logs` has the traceback.", 1
