"""The limit `train.max_hours`: when to stop training, so that the last evaluation and the export still fit."""

import time
from collections.abc import Mapping, Sequence

from appliance.store.writer import Writer
from appliance.trainers.base import Plan

_SAFETY_FACTOR = 1.25


class TimeLimit:
    """Counts a run's time against `train.max_hours`.

    The lives of all the run's supervisors count, with set-up and pauses, since the machine is taken meanwhile.
    """

    def __init__(self, plan: Plan, store: Writer) -> None:
        self._limit_seconds = 3600 * plan.recipe.train.max_hours
        self._export_start_seconds = plan.export_start_seconds
        self._store = store
        self._start = time.monotonic() - float(store.get("seconds_used") or 0)

    @property
    def seconds_used(self) -> float:
        return time.monotonic() - self._start

    @property
    def is_spent(self) -> bool:
        """Whether there is a limit, and the run has reached it."""
        return 0 < self._limit_seconds <= self.seconds_used

    def must_finish(self, durations: Mapping[str, Sequence[float]], evaluating: bool) -> bool:
        """Whether one more step would leave too little time to finish. `durations` are each phase's recent ones."""
        if not self._limit_seconds:
            return False
        save_seconds = max(durations.get("save") or [self._limit_seconds / 100])
        # The last save, and an export that writes the weights and reads them again.
        writing = 3 * save_seconds + min(self._export_start_seconds, self._limit_seconds / 10)
        evaluations = 2 if evaluating else 1
        work = max(durations.get("train") or [0]) + evaluations * self._store.last_eval_seconds()
        return self.seconds_used + _SAFETY_FACTOR * work + writing >= self._limit_seconds
