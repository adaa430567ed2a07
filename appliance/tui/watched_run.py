"""The run on the screen: the facts that several pages need, and the step cursor that they share."""

import json
import time
from bisect import bisect_left
from statistics import median

from appliance.records import RunState
from appliance.store.browser import Browser
from appliance.store.folder import RunFolder
from appliance.store.heartbeat import decode_heartbeat
from appliance.store.views import StepView
from appliance.utils.step_folders import step_of

_NORMAL_SILENCE_SECONDS = 15
_STEPS_FOR_ESTIMATE = 10


class WatchedRun:
    """A snapshot of a run's state, steps, evaluations and heartbeat. The app renews it once a second with `read`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.store = Browser(folder)
        self.cursor: int | None = None
        """The number of the selected step. None follows the newest."""
        self.read()

    def read(self) -> None:
        # All three are read before any is kept, so that a failed read cannot leave them at odds with each other.
        self.run = self.store.run()
        self.steps = self.store.history()
        self.evals = self.store.evals()
        self.setup = self.store.setup()
        self.heartbeat = decode_heartbeat(self.store.get("pulse")) if self.run.pid else None

    @property
    def steps_version(self) -> tuple[int, int]:
        """A value that changes whenever the list of steps does."""
        newest_id = self.steps[-1].id if self.steps else 0
        return len(self.steps), newest_id

    @property
    def step(self) -> StepView | None:
        """The step under the cursor, or else the newest."""
        return self.steps[self.step_index] if self.steps else None

    @property
    def step_index(self) -> int:
        """The index of `step` in `steps`."""
        newest = len(self.steps) - 1
        if self.cursor is None:
            return newest
        return min(bisect_left(self.steps, self.cursor, key=lambda step: step.step), newest)

    def move_cursor(self, steps: int) -> None:
        """Move the cursor by some steps. Past the newest step, it follows the newest again.

        In a live run, following is a position of its own after the newest step. It shows the groups under way.
        """
        following_live = self.cursor is None and self.run.pid
        index = (len(self.steps) if following_live else self.step_index) + steps
        if self.steps and index < len(self.steps):
            self.cursor = self.steps[max(0, index)].step
        else:
            self.cursor = None

    @property
    def setting_up(self) -> bool:
        return any(step.state not in ("done", "background") for step in self.setup)

    @property
    def silent_seconds(self) -> float:
        """The age of a live supervisor's last heartbeat if that is unusually old, and otherwise 0."""
        age = time.time() - self.heartbeat.time if self.heartbeat else 0
        return age if age > _NORMAL_SILENCE_SECONDS else 0

    @property
    def usual_step_seconds(self) -> float | None:
        recent = self.steps[-_STEPS_FOR_ESTIMATE:]
        return median(step.ended - step.began for step in recent) if recent else None

    @property
    def seconds_left(self) -> float | None:
        """An estimate of the time until the last step ends. It leaves out the final evaluation."""
        steps_left = self.run.total_steps - self.run.step
        if self.run.state != RunState.RUNNING or steps_left <= 0:
            return None
        usual = self.usual_step_seconds
        if not usual:
            return None
        return steps_left * usual - min(usual, self.seconds_in_step)

    @property
    def seconds_in_step(self) -> float:
        """The time since the last step ended, or since the trainer became ready if that is later."""
        moments = [self.run.started]
        moments += [step.ended or 0 for step in self.setup if step.name == "trainer"]
        if self.steps:
            moments.append(self.steps[-1].ended)
        return time.time() - max(moments)

    @property
    def seconds_until_disk_full(self) -> float | None:
        heartbeat = self.heartbeat
        if heartbeat and heartbeat.bytes_per_second and heartbeat.bytes_per_second > 0:
            return heartbeat.free_bytes / heartbeat.bytes_per_second
        return None

    @property
    def gpu_roles(self) -> dict[int, str]:
        """The role of each of the run's GPUs, by index: `train`, `serve` or `both`."""
        gpus = json.loads(str(self.store.get("gpus") or "{}"))
        train = gpus.get("train", [])
        serve = gpus.get("serve", [])
        if train == serve:
            return dict.fromkeys(train, "both")
        return dict.fromkeys(serve, "serve") | dict.fromkeys(train, "train")

    def checkpoint_steps(self) -> list[int]:
        return [step_of(path) for path in self.folder.checkpoints()]
