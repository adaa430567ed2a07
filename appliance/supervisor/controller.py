"""What an operator can ask of a run while it trains."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from appliance.errors import UserError
from appliance.health.disk import DiskMonitor
from appliance.records import RunState, Task
from appliance.rollout.episode import RunningEpisode
from appliance.rollout.task_queue import AdmissionQueue
from appliance.store.writer import Writer
from appliance.supervisor.control_socket import Action
from appliance.utils.clock import Clock
from appliance.utils.text import one_line


class RunController:
    def __init__(
        self, tasks: Mapping[str, Task], task_queue: AdmissionQueue, store: Writer, disk: DiskMonitor, holds_gpus: bool
    ) -> None:
        self._tasks = tasks
        self._task_queue = task_queue
        self._disk = disk
        self._held = "The GPUs stay held" if holds_gpus else "It holds no GPU, but keeps its memory"
        self._store = store
        self.save_wanted = asyncio.Event()
        self.running: dict[int, RunningEpisode] = {}
        self.clock = Clock()
        """Frozen while the run is paused."""
        self.resumed_at = 0
        """The step at which someone last let the run go."""
        task_queue.excluded.update(store.excluded_tasks())

    @contextmanager
    def offered(self, actions: dict[str, Action]) -> Iterator[None]:
        ours: dict[str, Action] = {
            "pause": self._pause_on_request,
            "resume": self.resume,
            "checkpoint": self.checkpoint,
            "cancel": self.cancel,
            "exclude": self.exclude,
            "include": self.include,
        }
        actions.update(ours)
        try:
            yield
        finally:
            for name in ours:
                del actions[name]

    def _pause_on_request(self, _target: str) -> str:
        if self.clock.frozen:
            raise UserError("The run is paused already.")
        return self.pause("")

    def pause(self, reason: str) -> str:
        self.clock.freeze()
        self.save_wanted.set()
        meaning = f"{self._held} until `appliance stop`. The run saves, and episodes wait with their clocks stopped."
        self._store.set(state=RunState.PAUSED, paused_for=reason, pause_means=meaning)
        return f"Paused. {meaning}"

    def resume(self, _target: str) -> str:
        if not self.clock.frozen:
            raise UserError("The run is not paused.")
        if low := self._disk.low():
            raise UserError(low.evidence, low.fix)
        self._disk.keep_reserve()
        self.clock.thaw()
        self.resumed_at = self._store.last_step()
        self._store.set(state=RunState.RUNNING, paused_for="")
        return "Resumed."

    def checkpoint(self, _target: str) -> str:
        self.save_wanted.set()
        return "The run saves once the trainer is between steps, if it has not already."

    def cancel(self, target: str) -> str:
        if not (running := next((each for key, each in self.running.items() if str(key) == target), None)):
            raise UserError(f"Episode {one_line(target)} is not running.")
        running.cancel()
        return f"Cancelled episode {target}. It has no reward, and enters no baseline."

    def exclude(self, target: str) -> str:
        if target not in self._tasks:
            raise UserError(f"{one_line(target)} is no training task. Held-out tasks stay, so that results compare.")
        if not any(self._task_queue.may_pass(task) for task in self._tasks.values() if task.id != target):
            raise UserError(f"{one_line(target)} is the last task that can be trained on.")
        self._task_queue.excluded.add(target)
        self._store.set_aside(target, "An operator excluded it.", by_operator=True)
        return f"Excluded {target}. Its groups that have begun are still trained."

    def include(self, target: str) -> str:
        if target not in self._task_queue.excluded:
            raise UserError(f"No operator has excluded {one_line(target)}.")
        self._task_queue.excluded.remove(target)
        self._store.set_aside(target, "", by_operator=True)
        return f"{target} is back in training."
