"""What a run keeps from one trainer to the next."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from appliance.evaluation.conditions import Conditions
from appliance.evaluation.task_digests import TaskDigests
from appliance.grading.admission import Decision
from appliance.health.disk import DiskMonitor
from appliance.health.monitor import HealthMonitor
from appliance.health.pilot_check import Pilot
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.rollout.task_queue import AdmissionQueue
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.supervisor.controller import RunController
from appliance.supervisor.time_limit import TimeLimit


@dataclass(frozen=True)
class RunContext:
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
    task_queue: AdmissionQueue
    check: Callable[[Task], Awaitable[Decision]]
    """Admission, even in a run that has turned it off."""
    controller: RunController
    health: HealthMonitor
    disk: DiskMonitor
    pilot: Pilot
    time_limit: TimeLimit
