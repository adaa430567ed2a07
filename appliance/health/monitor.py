"""Applies the health rules to a live run: it raises their alerts, and pauses where they say so."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Protocol

from appliance.health import rules
from appliance.health.disk import DiskMonitor
from appliance.health.rules import Finding, Steps
from appliance.health.sample import EpisodeStats, episode_stats
from appliance.recipe.schema import Recipe
from appliance.report.webhook import Webhook
from appliance.store.browser import Browser
from appliance.store.heartbeat import decode_heartbeat
from appliance.store.writer import Writer
from appliance.utils.clock import Clock

_log = logging.getLogger(__name__)
_RECENT_GROUPS = 32
_PATROL_SECONDS = 30
_QUIET_SECONDS = 3600
"""A rule that comes and goes is not reported more often than this."""


class RunControls(Protocol):
    """What the monitor needs in order to pause a run, and to leave pauses out of its timing."""

    clock: Clock
    resumed_at: int

    def pause(self, reason: str) -> str: ...


class HealthMonitor:
    """Applies the health rules to a live run, and times its phases."""

    def __init__(
        self,
        recipe: Recipe,
        store: Writer,
        history: Browser,
        controller: RunControls,
        disk: DiskMonitor,
        webhook: Webhook,
    ) -> None:
        self._recipe = recipe
        self._store = store
        self._history = history
        self._controller = controller
        self._disk = disk
        self._webhook = webhook
        self._last_seen: dict[str, float] = {}
        self._phase: tuple[str, str, float] | None = None
        self._evaluation = ""
        self.durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=20))
        """The recent ones of each phase, without pauses."""
        disk.on_low = self.found

    def found(self, finding: Finding | None) -> None:
        if not finding:
            return
        now, clock = self._controller.clock.now(), self._controller.clock
        pause = finding.pause and (self._recipe.health.pause or finding.rule == "disk_full")
        news = now - self._last_seen.get(finding.rule, float("-inf")) > _QUIET_SECONDS
        self._last_seen[finding.rule] = now
        message = f"{finding.evidence}\nFix: {finding.fix}"
        if news or (pause and not clock.frozen):
            _log.warning("%s", message)
            self._store.alert(finding.rule, message)
        if pause and not clock.frozen:
            self._store.event("run", self._controller.pause(message))
            self._webhook.tell("paused", finding.rule, message)

    def after_step(self) -> None:
        steps, recipe = self._history.history(), self._recipe
        findings = [
            rules.no_signal(steps, self._controller.resumed_at, recipe, self._sample_of),
            rules.logprob_drift(steps),
            rules.rising_truncation(steps, recipe, self._sample_of),
            rules.collapsing_entropy(steps),
            rules.touching_tests(steps),
        ]
        for finding in filter(None, findings):
            # After the last step there is nothing left to save.
            last = steps[-1].step >= recipe.train.steps
            self.found(replace(finding, pause=False) if last else finding)

    def after_evaluation(self, comparable_steps: Collection[int]) -> None:
        evals = [each for each in self._history.evals() if each.step in comparable_steps]
        self.found(rules.held_out_flat(self._history.history(), evals))

    @contextmanager
    def phase(self, name: str, activity: str) -> Iterator[None]:
        outer, began = self._phase, self._controller.clock.now()
        self._phase = name, activity, began
        self._show_activity()
        try:
            yield
        finally:
            self._phase = outer
        self.durations[name].append(self._controller.clock.now() - began)
        self._show_activity()

    @contextmanager
    def evaluating(self, activity: str) -> Iterator[None]:
        """Name an evaluation in the run's activity, beside the phases that go on meanwhile."""
        self._evaluation = activity
        self._show_activity()
        try:
            yield
        finally:
            self._evaluation = ""
        self._show_activity()

    def _show_activity(self) -> None:
        if not self._phase:
            return
        name, activity, _ = self._phase
        if self._evaluation and name != "evaluation":
            activity = f"{self._evaluation}, and {activity[0].lower()}{activity[1:]}"
        self._store.set(activity=activity)

    async def run(self) -> None:
        """The rules that cannot wait for a step, which may never come."""
        while True:
            for _ in range(_PATROL_SECONDS):
                self._disk.check()
                await asyncio.sleep(1)
            self.check()

    def check(self) -> None:
        groups = self._store.recent_groups(_RECENT_GROUPS)
        self.found(rules.infrastructure_errors(episode_stats(self._store, groups, turns=False)))
        if self._phase:
            name, activity, began = self._phase
            longest = 3600 + self._recipe.agent.timeout + self._recipe.sandbox.command_timeout
            self.found(rules.stalled(activity, self._controller.clock.now() - began, self.durations[name], longest))
        if (steps := self._history.history()[-20:]) and (pulse := decode_heartbeat(self._store.get("pulse"))):
            left = (self._recipe.train.steps - steps[-1].step) * fmean(step.ended - step.began for step in steps)
            left = min(left, 3600 * self._recipe.train.max_hours or left)
            self.found(rules.filling_disk(pulse.free_bytes, pulse.bytes_per_second, left, self._disk.floor))

    def _sample_of(self, steps: Steps) -> EpisodeStats:
        groups = self._store.trained_groups(steps[0].step, steps[-1].step)
        return episode_stats(self._store, groups, masking=self._recipe.train.mask_unfinished)
