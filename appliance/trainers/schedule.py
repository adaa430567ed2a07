"""The learning-rate schedule, which all trainers share."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The learning rate's schedule. It goes by the step, since a counter would miss the steps that send no command."""

    steps: int = 1
    warmup_steps: int = 0
    decay: str = "none"

    def share(self, step: int) -> float:
        """Return a step's share of the full rate. Steps count from 1, and neither the first nor the last gets 0."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        progress = min(1, (step - 1 - self.warmup_steps) / max(1, self.steps - self.warmup_steps))
        return {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[self.decay]
