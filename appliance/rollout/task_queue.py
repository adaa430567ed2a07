"""Lets a task into a run once its image is there and it has been admitted. It works ahead, so nothing waits for it."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress

from appliance.errors import InfraError, SandboxError, UserError
from appliance.grading.admission import NO_GOLD, Decision
from appliance.records import Task

_PATIENCE_SECONDS = 5
"""How long a task that is ready waits for its turn. Within this, the order is the seed's."""
_TRIES, _RETRY_SECONDS = 3, 600
_HOPELESS = 50
"""So many tasks fail from the start only for a cause that they share."""

_Key = tuple[str, int]


def _key(task: Task) -> _Key:
    """A held-out task may have the id of another. The task itself is too large to keep."""
    return task.id, hash(task)


class NoUsableTask(UserError):
    """Admission has refused all the tasks that it tried."""


class AdmissionQueue:
    def __init__(
        self,
        decide: Callable[[Task], Awaitable[Decision]],
        alert: Callable[[str, str], None],
        set_aside: Callable[[str, str], None] = lambda _task, _reason: None,
    ) -> None:
        self.excluded: set[str] = set()
        """The ids of tasks that an operator has taken out of training."""
        self._set_aside = set_aside
        self._decide = decide
        self._alert = alert
        self._answers: dict[_Key, asyncio.Task[bool]] = {}
        self._reasons: dict[_Key, str] = {}
        self._failed_at: dict[_Key, float] = {}

    def close(self) -> None:
        for answer in self._answers.values():
            answer.cancel()

    def may_pass(self, task: Task) -> bool:
        answer = self._answers.get(_key(task))
        return task.id not in self.excluded and not (answer and answer.done() and not answer.result())

    def expect(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._answer(task)

    async def usable(self, tasks: Sequence[Task]) -> list[Task]:
        answers = await asyncio.gather(*(asyncio.shield(self._answer(task)) for task in tasks))
        return list(itertools.compress(tasks, answers))

    async def feed(self, order: Iterator[tuple[int, Task]], tasks: int, ahead: int) -> AsyncGenerator[tuple[int, Task]]:
        """`order` is endless, and goes through `tasks` tasks in each epoch."""
        window: list[tuple[int, Task, asyncio.Task[bool]]] = []
        refused: dict[_Key, None] = {}
        one_passed, dry = False, 0
        while True:
            window += [
                (epoch, task, self._answer(task)) for epoch, task in itertools.islice(order, ahead - len(window))
            ]
            await asyncio.wait([window[0][2]], timeout=_PATIENCE_SECONDS)
            await asyncio.wait([entry[2] for entry in window], return_when=asyncio.FIRST_COMPLETED)
            for epoch, task, answer in [entry for entry in window if entry[2].done()][
                : 1 if window[0][2].done() else None
            ]:
                window.remove((epoch, task, answer))
                dry += 1
                if task.id in self.excluded:
                    self._reasons[_key(task)], refused[_key(task)] = "An operator excluded it.", None
                elif answer.result():
                    one_passed, dry = True, 0
                    yield epoch, task
                else:
                    refused[_key(task)] = None
            if not one_passed and len(refused) >= min(tasks, _HOPELESS):
                raise self._hopeless(list(refused))
            if dry >= 2 * tasks + ahead and all(answer.done() for answer in self._answers.values()):
                self._alert("admission", "Every task is now excluded or set aside, so the run waits for one.")
                await asyncio.sleep(_PATIENCE_SECONDS)
                dry = 0

    def _answer(self, task: Task) -> asyncio.Task[bool]:
        if time.monotonic() - self._failed_at.get(_key(task), float("inf")) > _RETRY_SECONDS:
            del self._failed_at[_key(task)], self._answers[_key(task)]
        if _key(task) not in self._answers:
            self._answers[_key(task)] = asyncio.create_task(self._ask(task))
        return self._answers[_key(task)]

    async def _ask(self, task: Task) -> bool:
        try:
            decision = await self._decided(task)
        except (InfraError, OSError) as error:
            self._reasons[_key(task)], self._failed_at[_key(task)] = str(error), time.monotonic()
            self._alert("admission", f"{task.id} is passed over for now: {error}")
            self._set_aside(task.id, f"Passed over for now: {error}")
            return False
        self._reasons[_key(task)] = decision.reason
        self._set_aside(task.id, "" if decision.usable else decision.reason)
        if decision.reason == NO_GOLD:
            self._alert("admission", "Some tasks have no gold patch, so nothing shows that they can be solved.")
        elif decision.reason:
            self._alert("admission", f"{task.id} is set aside. {decision.reason}")
        elif decision.note:
            self._alert("admission", f"{task.id}: {decision.note}")
        return decision.usable

    async def _decided(self, task: Task) -> Decision:
        """One lost sandbox must not cost a task its place in the epoch."""
        for _ in range(_TRIES - 1):
            with suppress(SandboxError):
                return await self._decide(task)
        return await self._decide(task)

    def _hopeless(self, refused: list[_Key]) -> Exception:
        reasons = "".join(f"\n  {key[0]}: {self._reasons[key]}" for key in refused[:3])
        cause = f"None of the first {len(refused)} tasks can be trained on.{reasons}"
        if any(key in self._failed_at for key in refused):
            return SandboxError(cause)
        return NoUsableTask(cause, "Correct the tasks. `appliance tasks check` gives the reason for each.")
