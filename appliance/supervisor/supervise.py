"""A run from set-up to its ending, which is always recorded with its cause."""

import asyncio
import json
import logging
import os
import resource
import signal
from collections.abc import Iterable
from contextlib import AsyncExitStack

from appliance.errors import ApplianceError, UserError
from appliance.export.exporting import export_checkpoint
from appliance.gateway.engine import Engine
from appliance.grading.admission import Admission
from appliance.grading.grader import Grader
from appliance.machine.detect import this_machine
from appliance.plan.plan import Plan
from appliance.recipe.loading import load_recipe
from appliance.records import RunState
from appliance.rollout.episode import Player, first_cause
from appliance.rollout.gate import Gate
from appliance.sandbox.scratch import closed
from appliance.sandbox.workspace import remove_tree
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.supervisor.control import Action, listening
from appliance.supervisor.heart import beating
from appliance.supervisor.planning import planned
from appliance.supervisor.pulling import pulling
from appliance.supervisor.setup import set_up, setup_step
from appliance.supervisor.steering import Steering
from appliance.supervisor.trainer_process import running_trainer
from appliance.supervisor.training import Stopped, Training, unless_stopped
from appliance.text import without_credentials
from appliance.versions import versions

_log = logging.getLogger(__name__)


def main(folder: RunFolder, lock: int) -> None:
    # The lock must end with us, and not live on in a child.
    os.set_inheritable(lock, False)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("appliance").setLevel(logging.INFO)
    # Each episode holds a few pipes, and the usual limit is 1024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    status = asyncio.new_event_loop().run_until_complete(supervise(folder))
    # A download that was stopped may still be busy in its thread.
    os._exit(status)


async def supervise(folder: RunFolder) -> int:
    stop = asyncio.Event()

    def signalled() -> None:
        store.event("operator", _ask_to_stop(stop))

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled)
    plan = planned(load_recipe(str(folder.recipe)), this_machine(), folder)
    store = Writer(folder.store)
    store.begin_run(plan.setup, plan.recipe.train.steps)
    state, message, status = RunState.FINISHED, "", 0
    try:
        remove_tree(folder.scratch)
        folder.scratch.mkdir()
        closed(folder.scratch)
        await _run(plan, folder, store, stop)
    except Exception as error:
        state, message, status = _ending(first_cause(error))
    remove_tree(folder.scratch)
    _log.log(logging.ERROR if status else logging.INFO, "The run %s. %s", state, message)
    store.end_run(state, message, status)
    store.close()
    return status


async def _run(plan: Plan, folder: RunFolder, store: Writer, stop: asyncio.Event) -> None:
    _note(store, "plan", plan.notes)
    store.set(gpus=json.dumps({"train": plan.train_gpus, "serve": plan.serve_gpus}), versions="\n".join(versions()))
    actions: dict[str, Action] = {"stop": lambda _: _ask_to_stop(stop)}
    async with listening(folder, actions, store), beating(folder, store) as heart, AsyncExitStack() as stack:
        parts = await unless_stopped(set_up(plan, folder, store, stack), stop)
        _note(store, "tasks", parts.tasks.notes)
        _note(store, "machine", parts.notes)
        images = pulling(plan.recipe, parts.tasks, parts.runtime, store)
        first_image = await unless_stopped(stack.enter_async_context(images), stop)
        with setup_step(plan, store, "trainer"):
            link = await stack.enter_async_context(running_trainer(plan, parts.model, folder))
            hello = await unless_stopped(link.hello(), stop)
        _note(store, "trainer", hello.notes)
        _log.info("The trainer is ready at step %d", hello.step)
        await unless_stopped(first_image.wait(), stop)
        store.set(state=RunState.RUNNING, model_folder=str(parts.model), model_name=plan.recipe.model.name)
        engine = Engine(hello.engine)
        stack.push_async_callback(engine.close)
        recipe, grader = plan.recipe, Grader(parts.runtime)
        admission = Admission(grader, recipe.sandbox, recipe.tasks.admission_runs, parallel=plan.machine.cpus)
        gate = Gate(admission.decide, lambda rule, note: _note(store, rule, [note]), store.set_aside)
        stack.callback(gate.close)
        player = Player(recipe, parts.agent, grader, engine, parts.template, store)
        heart.player = player
        steering = Steering(parts.tasks.train, gate, player.running, store)
        with steering.offered(actions):
            await Training(recipe, parts.tasks, gate, player.play, engine, link, store, stop, steering).run(hello)
    if plan.trainer == "slime":
        await unless_stopped(_export(folder, store), stop)


async def _export(folder: RunFolder, store: Writer) -> None:
    """Slime's exporter is a program of its own, and runs once the GPUs are free."""
    store.set(activity="Writing the model")
    await asyncio.to_thread(export_checkpoint, folder, None, folder.path / "model", lambda *_: None)
    store.set(exported_step=store.get("checkpoint_step"))


def _ask_to_stop(stop: asyncio.Event) -> str:
    stop.set()
    return "Stopping: the step being trained is finished and saved."


def _note(store: Writer, rule: str, notes: Iterable[str]) -> None:
    for note in notes:
        _log.warning("%s", note)
        store.alert(rule, note)


def _ending(error: BaseException) -> tuple[RunState, str, int]:
    if isinstance(error, Stopped):
        return RunState.STOPPED, "", 0
    if isinstance(error, ApplianceError):
        return RunState.FAILED, without_credentials(str(error)), 2 if isinstance(error, UserError) else 1
    _log.error("Unexpected error", exc_info=error)
    return RunState.FAILED, f"{type(error).__name__}: {error}\n`appliance logs` has the traceback.", 1
