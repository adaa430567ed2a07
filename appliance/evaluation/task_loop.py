"""The loop that admits an evaluation's tasks, and plays the samples that they still lack."""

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

_FAILURES_TO_GIVE_UP = 8
"""If so many tasks in a row get no score, they share a cause."""


async def admit(task: Task, admission: Admission, store: Writer) -> bool:
    """Run admission on a task, and return whether it can be scored. If not, it is set aside with the reason."""
    decision = await admission.decide(task)
    store.set_aside(task.id, "" if decision.usable else decision.reason)
    return decision.usable


@dataclass
class EvalTaskLoop:
    """Works through an evaluation's tasks, many at once, and tells the user a line about each."""

    recipe: Recipe
    step: int
    """The policy version that the episodes are stored with."""
    admission: Admission
    dispatcher: Dispatcher
    store: Writer
    tell: Callable[[str], None]
    admission_errors: dict[str, str] = field(default_factory=dict)
    """Why a task could not be checked, by its id."""

    async def run(self, missing: Mapping[Task, list[int]]) -> None:
        """Play the samples with these numbers of each task."""
        self._total = len(missing)
        self._ended = 0
        self._failures_in_a_row = 0
        # Tasks that failed before come last, so that they cannot keep the others from their turn.
        failed = self.store.failed_tasks()
        self._waiting = deque(sorted(missing, key=lambda task: task.id in failed))
        async with asyncio.TaskGroup() as workers:
            # The workers beyond the concurrency get images and check tasks while the others play.
            for _ in range(self.recipe.train.concurrency + self.recipe.sandbox.parallel_pulls):
                workers.create_task(self._work(missing))

    async def _work(self, missing: Mapping[Task, list[int]]) -> None:
        while self._waiting:
            task = self._waiting.popleft()
            try:
                usable = await admit(task, self.admission, self.store)
            except (InfraError, OSError) as error:
                outcome = str(error)
                self.admission_errors[task.id] = outcome
            else:
                outcome = await self._play(task, missing[task]) if usable else "set aside"
            self._ended += 1
            self.tell(f"{self._ended}/{self._total} {task.id}: {outcome}")

    async def _play(self, task: Task, samples: list[int]) -> str:
        """Play a task's samples, and return the outcome in words."""
        group = self.store.begin_group("eval", task, epoch=0, version=self.step)
        await self.dispatcher.play_group(group, samples, self.recipe.eval.temperature)
        self.store.end_group(group, "used" if group.scored else "failed")
        if group.scored:
            self._failures_in_a_row = 0
            return f"solved {sum(episode.reward == 1 for episode in group.scored)} of {len(group.scored)}"
        self._failures_in_a_row += 1
        cause = group_failure(group)
        if self._failures_in_a_row >= _FAILURES_TO_GIVE_UP and self._waiting and not self._any_episode_works():
            raise InfraError(
                f"{_FAILURES_TO_GIVE_UP} tasks in a row got no score. The last cause, on {task.id}: {cause}"
            )
        return f"no score. {one_line(cause, 400)}"

    def _any_episode_works(self) -> bool:
        """Whether a running episode has had a reply. Broken tasks fail fast, so a slower one may yet score."""
        return any(episode.turns for episode in self.store.live_episodes())
