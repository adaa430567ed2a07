"""What a run keeps from one trainer to the next."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from appliance.grading.admission import Decision
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.rollout.gate import Gate
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.supervisor.conditions import Conditions
from appliance.supervisor.disk import Disk
from appliance.supervisor.piloting import Pilot
from appliance.supervisor.steering import Steering
from appliance.supervisor.task_digests import TaskDigests
from appliance.supervisor.time_limit import TimeLimit
from appliance.supervisor.warden import Warden


@dataclass(frozen=True)
class Course:
    recipe: Recipe
    folder: RunFolder
    store: Writer
    stop: asyncio.Event
    tasks: Mapping[str, Task]
    held_out: list[Task]
    task_digests: TaskDigests
    """Those of the held-out tasks."""
    conditions: Conditions
    """Those of each evaluation."""
    gate: Gate
    check: Callable[[Task], Awaitable[Decision]]
    """Admission, even in a run that has turned it off."""
    steering: Steering
    warden: Warden
    disk: Disk
    pilot: Pilot
    time_limit: TimeLimit
