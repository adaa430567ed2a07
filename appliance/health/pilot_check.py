"""Holds a run's first step back until the pilot has a verdict. The groups that it sees are trained as usual."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from appliance.errors import ApplianceError, SandboxError
from appliance.grading.admission import Decision
from appliance.health.causes import Cause, broken, failing_part
from appliance.health.pilot import GO, report, stored_report, verdict
from appliance.health.rules import Finding
from appliance.health.sample import EpisodeStats, episode_stats
from appliance.recipe.schema import Recipe
from appliance.records import Group, Task
from appliance.rollout.task_queue import NoUsableTask
from appliance.store.writer import Writer
from appliance.utils.text import one_line, without_credentials

_log = logging.getLogger(__name__)
_CHECKED_TASKS = 4
_POLL_SECONDS = 0.2


class Pilot:
    def __init__(self, recipe: Recipe, store: Writer, alone: bool) -> None:
        self.alone = alone
        """Whether the run is to end with the verdict."""
        self.wanted = alone or (recipe.health.pilot and not store.last_step())
        self._recipe = recipe
        self._store = store
        self.forget_failures()
        if self.wanted:
            store.set(pilot=None)

    def forget_failures(self) -> None:
        """Those under an earlier trainer say nothing of this one."""
        self._first_group = self._store.next_group_id()

    async def judge(self, groups: list[Group], check: Callable[[Task], Awaitable[Decision]]) -> Cause | None:
        """None if it needs more groups. `check` tries a task's own fix and the empty patch."""
        sample = self._sample()
        if not (cause := verdict(sample, self._recipe)):
            return None
        if cause != GO and not cause.name.startswith("broken"):
            tasks = list({group.task: None for group in groups})[:_CHECKED_TASKS]
            decisions = await asyncio.gather(*map(check, tasks))
            refused = [
                f"{task.id}: {each.reason}" for task, each in zip(tasks, decisions, strict=True) if not each.usable
            ]
            if 2 * len(refused) > len(tasks):
                cause = broken("grader", f"{len(refused)} of {len(tasks)} tasks fail admission. {refused[0]}")
        self._record(cause, sample)
        return cause

    async def first_sign(self) -> None:
        """Wait for the verdict, or for one mixed group, which already makes it `go`. The first batch bounds this."""
        seen = 0
        while self.wanted:
            ready = len(self._store.ready_groups())
            if ready != seen and self._sample(turns=self._recipe.train.mask_unfinished).mixed:
                return
            seen = ready
            await asyncio.sleep(_POLL_SECONDS)

    def trained(self, seconds: float) -> None:
        if (found := stored_report(self._store.get("pilot"))) and found.train_seconds is None:
            self._store.set(pilot=replace(found, train_seconds=seconds).encoded())

    def failed(self, error: BaseException) -> None:
        """A run that ends before the pilot's verdict may have a cause that the pilot knows."""
        if not self.wanted or not isinstance(error, ApplianceError):
            return
        sample, said = self._sample(), one_line(without_credentials(error.cause), 1000)
        in_setup = any(step.name == "sandbox" and step.state == "running" for step in self._store.setup())
        if isinstance(error, NoUsableTask):
            self._record(broken("grader", said), sample)
        elif in_setup or isinstance(error, SandboxError):
            self._record(broken("sandbox", said), sample)
        elif sample.failures.total() > sample.episodes:
            self._record(failing_part(sample), sample)

    def _sample(self, turns: bool = True) -> EpisodeStats:
        groups = self._store.ready_groups() + self._store.failed_groups(self._first_group)
        return episode_stats(self._store, groups, turns, masking=self._recipe.train.mask_unfinished)

    def _record(self, cause: Cause, sample: EpisodeStats) -> None:
        self.wanted = False
        made = report(cause, sample, self._recipe, self._store.ready_groups_seconds())
        self._store.set(pilot=made.encoded())
        _log.info("The pilot:\n  %s", "\n  ".join(made.lines()))


def as_finding(cause: Cause) -> Finding | None:
    evidence = f"The pilot's verdict is: {cause.name.replace('_', ' ')}. {cause.evidence}"
    return None if cause == GO else Finding("pilot", evidence, cause.fix, pause=True)
