"""The pilot within a run. It holds the first step back until it has a verdict, and its groups are trained as usual."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from appliance.errors import ApplianceError, SandboxError
from appliance.grading.admission import AdmissionDecision
from appliance.health.causes import Cause, broken_part_cause, infrastructure_cause
from appliance.health.pilot import GO, build_report, decode_pilot_report, pilot_verdict
from appliance.health.rules import Finding
from appliance.health.stats import EpisodeStats, episode_stats
from appliance.recipe.schema import Recipe
from appliance.records import Group, Task
from appliance.rollout.task_queue import NoUsableTask
from appliance.store.writer import Writer
from appliance.utils.text import one_line, without_credentials

_log = logging.getLogger(__name__)
_CHECKED_TASKS = 4
_POLL_SECONDS = 0.2

CheckTask = Callable[[Task], Awaitable[AdmissionDecision]]
"""Runs admission on a task: it grades the task's own fix and the empty patch."""


class Pilot:
    """Judges from a run's first groups whether the run can learn, and stores a `PilotReport`."""

    def __init__(self, recipe: Recipe, store: Writer, only_pilot: bool) -> None:
        self.only_pilot = only_pilot
        """Whether the run ends with the verdict, as under `appliance pilot`."""
        self.pending = only_pilot or (recipe.health.pilot and not store.last_step())
        """Whether the run still waits for a verdict."""
        self._recipe = recipe
        self._store = store
        self.forget_failures()
        if self.pending:
            store.set(pilot=None)

    def forget_failures(self) -> None:
        """Leave out the groups that have failed so far. Failures under an earlier trainer say nothing of this one."""
        self._first_group = self._store.next_group_id()

    async def judge(self, groups: list[Group], check_task: CheckTask) -> Cause | None:
        """Record and return the verdict on all finished groups, or return None if more are needed.

        Before it blames the recipe, it checks some tasks of `groups`, since a broken grader also gives equal rewards.
        """
        stats = self._stats()
        verdict = pilot_verdict(stats, self._recipe)
        if not verdict:
            return None
        if verdict != GO and not verdict.name.startswith("broken"):
            verdict = await _find_broken_grader(groups, check_task) or verdict
        self._record(verdict, stats)
        return verdict

    async def wait_for_signal(self) -> None:
        """Wait for the verdict, or for one mixed group, which already makes it `go`. The first batch bounds this."""
        seen = 0
        while self.pending:
            ready = len(self._store.ready_groups())
            if ready != seen and self._stats(read_turns=self._recipe.train.mask_unfinished).mixed:
                return
            seen = ready
            await asyncio.sleep(_POLL_SECONDS)

    def record_train_time(self, seconds: float) -> None:
        """Add the duration of the first step's training to the stored report."""
        report = decode_pilot_report(self._store.get("pilot"))
        if report and report.train_seconds is None:
            self._store.set(pilot=replace(report, train_seconds=seconds).to_json())

    def record_failure(self, error: BaseException) -> None:
        """Record a verdict for a run that has failed before it had one, if the error shows which part is broken."""
        if not self.pending or not isinstance(error, ApplianceError):
            return
        stats = self._stats()
        evidence = one_line(without_credentials(error.cause), 1000)
        in_sandbox_setup = any(step.name == "sandbox" and step.state == "running" for step in self._store.setup())
        if isinstance(error, NoUsableTask):
            self._record(broken_part_cause("grader", evidence), stats)
        elif in_sandbox_setup or isinstance(error, SandboxError):
            self._record(broken_part_cause("sandbox", evidence), stats)
        elif stats.failures.total() > stats.episodes:
            self._record(infrastructure_cause(stats), stats)

    def _stats(self, read_turns: bool = True) -> EpisodeStats:
        groups = self._store.ready_groups() + self._store.failed_groups(self._first_group)
        return episode_stats(self._store, groups, read_turns, mask_unfinished=self._recipe.train.mask_unfinished)

    def _record(self, verdict: Cause, stats: EpisodeStats) -> None:
        self.pending = False
        report = build_report(verdict, stats, self._recipe, self._store.ready_groups_seconds())
        self._store.set(pilot=report.to_json())
        _log.info("The pilot:\n  %s", "\n  ".join(report.lines()))


def verdict_finding(verdict: Cause) -> Finding | None:
    """Return the finding that pauses a run for this verdict, or None for `GO`."""
    if verdict == GO:
        return None
    evidence = f"The pilot's verdict is: {verdict.name.replace('_', ' ')}. {verdict.evidence}"
    return Finding("pilot", evidence, verdict.fix, pause=True)


async def _find_broken_grader(groups: list[Group], check_task: CheckTask) -> Cause | None:
    """Return a cause if most of the groups' first few tasks fail admission."""
    tasks = list(dict.fromkeys(group.task for group in groups))[:_CHECKED_TASKS]
    decisions = await asyncio.gather(*map(check_task, tasks))
    refusals = [
        f"{task.id}: {decision.reason}" for task, decision in zip(tasks, decisions, strict=True) if not decision.usable
    ]
    if 2 * len(refusals) <= len(tasks):
        return None
    return broken_part_cause("grader", f"{len(refusals)} of {len(tasks)} tasks fail admission. {refusals[0]}")
