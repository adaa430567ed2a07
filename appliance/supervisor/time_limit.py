"""`train.max_hours`: when to stop training, so that the last evaluation and the export still fit."""

import time
from collections.abc import Mapping, Sequence

from appliance.store.writer import Writer
from appliance.trainers.base import Plan

_SAFETY = 1.25


class TimeLimit:
    def __init__(self, plan: Plan, store: Writer) -> None:
        self._seconds = 3600 * plan.recipe.train.max_hours
        self._export_start_seconds = plan.export_start_seconds
        self._store = store
        self._zero = time.monotonic() - float(store.get("seconds_used") or 0)

    @property
    def used(self) -> float:
        """The lives of all the run's supervisors, set-up and pauses included: the machine is taken meanwhile."""
        return time.monotonic() - self._zero

    @property
    def spent(self) -> bool:
        return 0 < self._seconds <= self.used

    def is_up(self, durations: Mapping[str, Sequence[float]], evaluating: bool) -> bool:
        if not self._seconds:
            return False
        save_seconds = max(durations.get("save") or [self._seconds / 100])
        # The last save, and an export that writes the weights and reads them again.
        writing = 3 * save_seconds + min(self._export_start_seconds, self._seconds / 10)
        evaluations = 2 if evaluating else 1
        work = max(durations.get("train") or [0]) + evaluations * self._store.last_eval_seconds()
        return self.used + _SAFETY * work + writing >= self._seconds
