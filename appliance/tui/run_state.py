"""The run on the screen: what every page needs of it, read once a second, and the step cursor that they share."""

import json
import time
from bisect import bisect_left
from statistics import median

from appliance.store.browser import Browser
from appliance.store.folder import RunFolder
from appliance.store.heartbeat import decode_heartbeat
from appliance.store.views import StepView

_QUIET_SECONDS = 15


class WatchedRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.store = Browser(folder)
        self.cursor: int | None = None
        """A step. None follows the newest."""
        self.read()

    def read(self) -> None:
        self.run, self.steps, self.evals = self.store.run(), self.store.history(), self.store.evals()
        self.setup = self.store.setup()
        self.pulse = decode_heartbeat(self.store.get("pulse")) if self.run.pid else None

    @property
    def edition(self) -> tuple[int, int]:
        """Changes whenever the steps do."""
        return len(self.steps), self.steps[-1].id if self.steps else 0

    @property
    def step(self) -> StepView | None:
        """The one under the cursor, or else the newest."""
        return self.steps[self.place] if self.steps else None

    @property
    def place(self) -> int:
        found = len(self.steps) if self.cursor is None else bisect_left(self.steps, self.cursor, key=lambda s: s.step)
        return min(found, len(self.steps) - 1)

    def move_cursor(self, steps: int) -> None:
        """Past the newest step, it follows again. In a live run that is a place of its own: the groups under way."""
        place = (len(self.steps) if self.cursor is None and self.run.pid else self.place) + steps
        self.cursor = self.steps[max(0, place)].step if self.steps and place < len(self.steps) else None

    @property
    def setting_up(self) -> bool:
        return any(step.state not in ("done", "background") for step in self.setup)

    @property
    def silence(self) -> float:
        """For how long a live supervisor has missed its pulse, if that is unusual."""
        quiet = time.time() - self.pulse.time if self.pulse else 0
        return quiet if quiet > _QUIET_SECONDS else 0

    @property
    def usual_seconds(self) -> float | None:
        return median(step.ended - step.began for step in self.steps[-10:]) if self.steps else None

    @property
    def seconds_left(self) -> float | None:
        """An estimate, without the last evaluation."""
        if self.run.state != "running" or not (usual := self.usual_seconds) or self.run.step >= self.run.total_steps:
            return None
        return (self.run.total_steps - self.run.step) * usual - min(usual, self.seconds_in_step)

    @property
    def seconds_in_step(self) -> float:
        ready = max([self.run.started, *(step.ended or 0 for step in self.setup if step.name == "trainer")])
        return time.time() - max(ready, self.steps[-1].ended if self.steps else 0)

    @property
    def seconds_of_disk(self) -> float | None:
        rate = self.pulse and self.pulse.bytes_per_second
        return self.pulse.free_bytes / rate if self.pulse and rate and rate > 0 else None

    @property
    def gpu_roles(self) -> dict[int, str]:
        gpus = json.loads(str(self.store.get("gpus") or "{}"))
        train, serve = gpus.get("train", []), gpus.get("serve", [])
        return {each: "both" if train == serve else "train" if each in train else "serve" for each in train + serve}

    def checkpoints(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.folder.path.glob("checkpoints/step-" + "[0-9]" * 8))
