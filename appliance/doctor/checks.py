"""What can be found out about a machine without installing anything."""

import asyncio
from dataclasses import dataclass

from appliance.errors import ApplianceError
from appliance.install.bubblewrap import find_bubblewrap
from appliance.machine.detect import Machine
from appliance.machine.gpus import gpu_notes
from appliance.planning import make_plan
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import SandboxConfig
from appliance.sandbox.create import start_local_runtime
from appliance.sandbox.runtime import ImagePulls
from appliance.sandbox.scratch import scratch_folder
from appliance.trainers.default_recipe import default_recipe
from appliance.trainers.registry import choose_backend
from appliance.utils.paths import home

# What the starter recipe needs, with PyTorch for a CPU.
_MEMORY_GIB, _DISK_GIB = 6, 4


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'}  {self.name:<10}  {self.detail}"


def quick_checks(machine: Machine) -> list[Check]:
    gpus = ", ".join(f"{gpu.name} ({gpu.memory_gib:g} GiB)" for gpu in machine.gpus)
    memory, disk = machine.memory_gib, machine.disk_gib
    return [
        Check("processors", True, f"{machine.cpus} cores; {gpus or 'no GPU, so training uses the CPU'}"),
        *([_gpus(machine)] if machine.gpus else []),
        Check("memory", memory >= _MEMORY_GIB, f"{memory:g} GiB; the starter needs {_MEMORY_GIB}"),
        Check("disk", disk >= _DISK_GIB, f"{disk:g} GiB free at {home()}; it needs {_DISK_GIB}"),
        _sandbox(),
        _trainer(machine),
        *([_default_run(machine)] if len(machine.gpus) > 1 else []),
    ]


def _gpus(machine: Machine) -> Check:
    """Only a plan can tell whether busy or mixed GPUs are enough."""
    return Check("gpus", True, "\n  ".join(gpu_notes(machine, list(machine.by_index))) or "idle, and of one kind")


def _default_run(machine: Machine) -> Check:
    """What `up` would check before its downloads, but for the task images. It fetches the model's config.json."""
    name = default_recipe(machine)
    try:
        plan = make_plan(load_recipe(name), machine)
        notes = plan.check_machine(home() / "runs", ImagePulls())
    except ApplianceError as error:
        return Check("recipe", False, f"{name}: {error}")
    return Check("recipe", True, "\n  ".join([f"{name} fits, by the estimate and before its images", *notes]))


def _trainer(machine: Machine) -> Check:
    """The state of the trainer that the machine's default recipe would get."""
    try:
        backend = choose_backend(load_recipe(default_recipe(machine)), machine)
        return Check("trainer", True, backend.readiness(machine))
    except ApplianceError as error:
        return Check("trainer", False, str(error))


def _sandbox() -> Check:
    passed_over: dict[str, ApplianceError] = {}

    async def probe() -> str:
        with scratch_folder() as scratch:
            runtime = await start_local_runtime(SandboxConfig(), scratch, lambda *_: None, passed_over)
            return runtime.name

    if not find_bubblewrap():
        return Check("sandbox", True, "not tried: bubblewrap is missing or too old, and the first run installs it")
    try:
        chosen = asyncio.run(probe())
    except (ApplianceError, OSError) as error:
        return Check("sandbox", False, str(error))
    others = "".join(f"\n  {name}: {error.cause}" for name, error in passed_over.items())
    return Check("sandbox", True, f"`auto` picks {chosen}, the quickest runtime that starts here{others}")
