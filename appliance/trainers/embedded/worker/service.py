"""The trainer's three threads: the engine's HTTP server, the sampler, and the loop that follows commands."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import transformers

from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.out_of_memory import explain_out_of_memory
from appliance.trainers.embedded.worker.sampler import Sampler
from appliance.trainers.embedded.worker.server import start_engine
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from appliance.trainers.protocol import Command, SupervisorClient, follow_commands
from appliance.utils.memory import return_free_memory

_UPDATE_SECONDS = 1800


async def serve(settings: EmbeddedSettings, supervisor: SupervisorClient) -> None:
    """Run the trainer until the supervisor says `stop`, or until one of its threads fails."""
    transformers.logging.disable_progress_bar()
    with explain_out_of_memory("loading the model"):
        learner = None if settings.serve_only else Learner(settings)
        sampler = Sampler(settings)
    socket_path = f"{settings.sockets}/engine.sock"
    await start_engine(sampler, settings.context, socket_path)
    engine = f"unix:{socket_path}"
    threads = [_start_thread("sampling", lambda: sampler.serve(threading.Event()))]
    if learner:
        threads.append(_start_thread("training", lambda: _train(settings, supervisor, learner, sampler, engine)))
    else:
        threads.append(_start_thread("serving", lambda: _wait_for_stop(supervisor, sampler, engine)))
    ended, _ = await asyncio.wait(threads, return_when=asyncio.FIRST_COMPLETED)
    ended.pop().result()


def _wait_for_stop(supervisor: SupervisorClient, sampler: Sampler, engine: str) -> None:
    supervisor.hello(engine, 0, sampler.weight_version, [])
    while supervisor.poll().kind != "stop":
        continue


@dataclass(frozen=True)
class _EmbeddedWorker:
    """Carries out the supervisor's commands with a learner and a sampler in this process."""

    settings: EmbeddedSettings
    learner: Learner
    sampler: Sampler

    def train(self, command: Command) -> dict[str, float]:
        if self.settings.on_policy:
            self.sampler.free_cache().result(_UPDATE_SECONDS)
        return self.learner.train(command)

    def send_weights(self, step: int) -> str:
        try:
            self.sampler.load(self.learner.changed_weights(), step).result(_UPDATE_SECONDS)
        except TimeoutError as error:
            raise TimeoutError(f"Waited {_UPDATE_SECONDS} s for the sampler to take new weights.") from error
        return_free_memory()
        return self.sampler.weight_version

    def save(self, command: Command) -> Path:
        path = checkpoints.save(self.learner, self.settings, command.step)
        if command.export:
            checkpoints.export(self.learner, self.settings)
        return path


def _train(
    settings: EmbeddedSettings, supervisor: SupervisorClient, learner: Learner, sampler: Sampler, engine: str
) -> None:
    worker = _EmbeddedWorker(settings, learner, sampler)
    step = checkpoints.restore(learner, settings)
    if step:
        worker.send_weights(step)
    reasons = {"Sampling": sampler.fallback_reason, "Training": learner.fallback_reason}
    notes = [
        f"{part} shares no prefixes with this model, and is slower: {reason}."
        for part, reason in reasons.items()
        if reason
    ]
    supervisor.hello(engine, step, sampler.weight_version, notes)
    follow_commands(supervisor, worker)


def _start_thread(phase: str, work: Callable[[], None]) -> asyncio.Future[None]:
    """Run `work` in a thread that, unlike that of `asyncio.to_thread`, does not keep the process alive."""

    def run() -> None:
        try:
            with explain_out_of_memory(phase):
                work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    outcome: Future[None] = Future()
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
