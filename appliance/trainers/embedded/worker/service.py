"""The trainer's three threads: the engine's HTTP server, the sampler, and the loop that follows orders."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

import transformers

from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.out_of_memory import watching_memory
from appliance.trainers.embedded.worker.sampler import Sampler
from appliance.trainers.embedded.worker.server import start_engine
from appliance.trainers.protocol import SupervisorClient
from appliance.trainers.settings import EmbeddedSettings
from appliance.utils.memory import return_free_memory

_UPDATE_SECONDS = 1800


async def serve(settings: EmbeddedSettings, supervisor: SupervisorClient) -> None:
    transformers.logging.disable_progress_bar()
    with watching_memory("loading the model"):
        learner = None if settings.serve_only else Learner(settings)
        sampler = Sampler(settings)
    socket_path = f"{settings.sockets}/engine.sock"
    await start_engine(sampler, settings.context, socket_path)
    engine = f"unix:{socket_path}"
    threads = [_in_thread("sampling", lambda: sampler.serve(threading.Event()))]
    if learner:
        threads.append(_in_thread("training", lambda: _follow_orders(settings, supervisor, learner, sampler, engine)))
    else:
        threads.append(_in_thread("serving", lambda: _wait_for_stop(supervisor, sampler, engine)))
    ended, _ = await asyncio.wait(threads, return_when=asyncio.FIRST_COMPLETED)
    ended.pop().result()


def _wait_for_stop(supervisor: SupervisorClient, sampler: Sampler, engine: str) -> None:
    supervisor.hello(engine, 0, sampler.label, [])
    while supervisor.poll().kind != "stop":
        continue


def _follow_orders(
    settings: EmbeddedSettings, supervisor: SupervisorClient, learner: Learner, sampler: Sampler, engine: str
) -> None:
    def send_weights(step: int) -> None:
        try:
            sampler.load(learner.changed_weights(), step).result(_UPDATE_SECONDS)
        except TimeoutError as error:
            raise TimeoutError(f"Waited {_UPDATE_SECONDS} s for the sampler to take new weights.") from error

    if step := checkpoints.restore(learner, settings):
        send_weights(step)
    reasons = {"Sampling": sampler.fallback_reason, "Training": learner.fallback_reason}
    notes = [
        f"{part} shares no prefixes with this model, and is slower: {why}." for part, why in reasons.items() if why
    ]
    supervisor.hello(engine, step, sampler.label, notes)
    while (order := supervisor.poll()).kind != "stop":
        if order.kind == "train":
            if settings.on_policy:
                sampler.free_cache().result(_UPDATE_SECONDS)
            supervisor.trained(order.step, learner.train(order))
            while not supervisor.may_update(order.step):
                continue
            send_weights(order.step)
            return_free_memory()
            supervisor.updated(order.step, sampler.label)
        elif order.kind == "save":
            path = checkpoints.save(learner, settings, order.step)
            if order.export:
                checkpoints.export(learner, settings)
            supervisor.saved(order.step, str(path))


def _in_thread(phase: str, work: Callable[[], None]) -> asyncio.Future[None]:
    """Unlike `asyncio.to_thread`, this thread does not keep the process alive."""

    def run() -> None:
        try:
            with watching_memory(phase):
                work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    outcome: Future[None] = Future()
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
