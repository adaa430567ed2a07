"""The trainer's process: the loop that follows commands, and the threads that watch the engine and the other ranks."""

import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from appliance.errors import InfraError
from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.engines.base import Engine
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.out_of_memory import explain_out_of_memory
from appliance.trainers.embedded.worker.ranks import Ranks
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from appliance.trainers.embedded.worker.weights import adapter_weights, changed_weights
from appliance.trainers.protocol import Command, SupervisorClient, follow_commands
from appliance.utils.memory import return_free_memory
from appliance.utils.plugins import load_plugin

_ENGINES = {
    "embedded": "appliance.trainers.embedded.worker.engines.own:OwnEngine",
    "sglang": "appliance.trainers.embedded.worker.engines.sglang:SGLangEngine",
    "vllm": "appliance.trainers.embedded.worker.engines.vllm:VLLMEngine",
}


class _Threads:
    """Threads that do not keep the process alive. The first of them to end ends the trainer."""

    def __init__(self) -> None:
        self._endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def start(self, phase: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                with explain_out_of_memory(phase):
                    work()
                self._endings.put(None)
            except BaseException as error:
                self._endings.put(error)

        threading.Thread(target=run, daemon=True).start()

    def wait_for_first(self) -> None:
        if error := self._endings.get():
            raise error


class _NoEngine(Engine):
    """Stands for the engine in the other ranks, which only help to gather its weights."""

    def __init__(self, settings: EmbeddedSettings) -> None:
        self._stream = adapter_weights if settings.engine.adapters else changed_weights

    def stage(self, model: Any, step: int) -> None:
        deque(self._stream(model), maxlen=0)


@dataclass(frozen=True)
class _RankWorker:
    """Carries out the supervisor's commands in one rank. The first passes each on to the others."""

    settings: EmbeddedSettings
    learner: Learner
    engine: Engine

    def train(self, command: Command) -> dict[str, float]:
        self._pass_on("train", command)
        self.engine.make_room()
        if self.settings.engine.takes_turns:
            self.learner.return_to_device()
        return self.learner.train(command)

    def send_weights(self, step: int) -> str:
        self._pass_on("send_weights", step)
        self.engine.stage(self.learner.model, step)
        if self.settings.engine.takes_turns:
            self.learner.leave_device()
        self.engine.serve_staged()
        return_free_memory()
        return self.engine.weight_version

    def score(self, tokens: list[int]) -> torch.Tensor:
        self._pass_on("score", tokens)
        return self.learner.scorer.unscaled_logprobs(tokens)

    def save(self, command: Command) -> Path:
        self._pass_on("save", command)
        path = checkpoints.save(self.learner, self.settings, command.step)
        if command.export:
            checkpoints.export(self.learner, self.settings)
        return path

    def _pass_on(self, method: str, argument: object) -> None:
        if not self.learner.ranks.rank:
            self.learner.ranks.broadcast((method, argument))


def serve(settings: EmbeddedSettings, supervisor: SupervisorClient) -> None:
    """Run the first rank until the supervisor says `stop`, or until one of its threads fails."""
    transformers.logging.disable_progress_bar()
    threads = _Threads()
    with explain_out_of_memory("loading the model"):
        engine: Engine = load_plugin("The engine", settings.engine.name, _ENGINES)(settings)
    threads.start("sampling", engine.watch)
    if settings.serve_only:
        threads.start("serving", partial(_serve_only, supervisor, engine))
    else:
        for rank in range(1, len(settings.devices)):
            threads.start("training", partial(_run_rank, rank))
        threads.start("training", partial(_lead, settings, supervisor, engine))
    try:
        threads.wait_for_first()
    finally:
        engine.close()


def follow(settings: EmbeddedSettings, rank: int) -> None:
    """Run one of the other ranks, until the first ends."""
    transformers.logging.disable_progress_bar()
    learner = _make_learner(settings, rank)
    checkpoints.restore(learner, settings)
    worker = _RankWorker(settings, learner, _NoEngine(settings))
    with explain_out_of_memory("training"):
        while True:
            method, argument = learner.ranks.broadcast(("", None))
            getattr(worker, method)(argument)


def _serve_only(supervisor: SupervisorClient, engine: Engine) -> None:
    engine.wait_until_ready()
    supervisor.hello(engine.address, 0, engine.weight_version, [])
    while supervisor.poll().kind != "stop":
        continue


def _lead(settings: EmbeddedSettings, supervisor: SupervisorClient, engine: Engine) -> None:
    if settings.engine.shares_gpu:
        # SGLang sizes its cache by the memory that it finds free.
        engine.wait_until_ready()
        engine.make_room()
    learner = _make_learner(settings, 0)
    step = checkpoints.restore(learner, settings)
    if not settings.engine.shares_gpu:
        engine.wait_until_ready()
    worker = _RankWorker(settings, learner, engine)
    if step or settings.quantize != "none" or settings.engine.adapters or settings.engine.takes_turns:
        worker.send_weights(step)
    engine.compare_with_learner(worker.score)
    supervisor.hello(engine.address, step, engine.weight_version, [*engine.notes, *learner.notes])
    follow_commands(supervisor, worker)


def _make_learner(settings: EmbeddedSettings, rank: int) -> Learner:
    device = settings.devices[rank]
    if device != "cpu":
        torch.cuda.set_device(device)
    with explain_out_of_memory("loading the model"):
        return Learner(settings, Ranks(rank, len(settings.devices), device, f"{settings.sockets}/ranks.store"))


def _run_rank(rank: int) -> None:
    """Start another rank, which ends with this process, and raise when it ends before."""
    process = subprocess.Popen([*sys.orig_argv, str(rank)], stdin=subprocess.PIPE)
    status = process.wait()
    raise InfraError(f"The trainer's rank {rank} ended with status {status}.", "See `appliance logs --trainer`.")
