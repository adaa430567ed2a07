"""Playing the samples that an evaluation still lacks."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from appliance.errors import InfraError
from appliance.grading.admission import Admission
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.rollout.dispatcher import Dispatcher
from appliance.rollout.episode import group_failure
from appliance.store.writer import Writer
from appliance.utils.text import one_line

_HOPELESS = 8
"""So many tasks in a row get no score only for a cause that they share."""


async def admit(task: Task, admission: Admission, store: Writer) -> bool:
    decision = await admission.decide(task)
    store.set_aside(task.id, "" if decision.usable else decision.reason)
    return decision.usable


@dataclass
class TaskLoop:
    recipe: Recipe
    step: int
    admission: Admission
    dispatcher: Dispatcher
    store: Writer
    tell: Callable[[str], None]
    errors: dict[str, str] = field(default_factory=dict)
    """Why a task could not be checked."""

    async def run(self, missing: Mapping[Task, list[int]]) -> None:
        concurrency = self.recipe.train.concurrency
        self._total, self._ended, self._failed_in_a_row = len(missing), 0, 0
        # Tasks that failed before come last, so that they cannot keep the others from their turn.
        failed = self.store.failed_tasks()
        self._waiting = deque(sorted(missing.items(), key=lambda each: each[0].id in failed))
        async with asyncio.TaskGroup() as workers:
            # The spare ones get images and check tasks while the others play.
            for _ in range(concurrency + self.recipe.sandbox.parallel_pulls):
                workers.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting:
            task, samples = self._waiting.popleft()
            try:
                usable = await admit(task, self.admission, self.store)
            except (InfraError, OSError) as error:
                news = self.errors[task.id] = str(error)
            else:
                news = await self._play(task, samples) if usable else "set aside"
            self._ended += 1
            self.tell(f"{self._ended}/{self._total} {task.id}: {news}")

    async def _play(self, task: Task, samples: list[int]) -> str:
        group = self.store.begin_group("eval", task, 0, self.step)
        await self.dispatcher.play_group(group, samples, self.recipe.eval.temperature)
        self.store.end_group(group, "used" if group.scored else "failed")
        if group.scored:
            self._failed_in_a_row = 0
            return f"solved {sum(each.reward == 1 for each in group.scored)} of {len(group.scored)}"
        self._failed_in_a_row += 1
        cause = group_failure(group)
        if self._failed_in_a_row >= _HOPELESS and self._waiting and not self._worth_going_on():
            raise InfraError(f"{_HOPELESS} tasks in a row got no score. The last cause, on {task.id}: {cause}")
        return f"no score. {one_line(cause, 400)}"

    def _worth_going_on(self) -> bool:
        """Broken tasks fail fast and good ones take long, so an episode that gets replies may prove otherwise."""
        return any(episode.turns for episode in self.store.live_episodes())
