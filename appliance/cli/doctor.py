"""`doctor`."""

from dataclasses import dataclass

import typer

from appliance.cli.output import AsJson, show, show_json
from appliance.errors import ApplianceError

# What the starter recipe needs, with PyTorch for a CPU.
_MEMORY_GIB, _DISK_GIB = 6, 4


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Check this machine. Installs nothing, and exits 1 if a run could not start."""
    from appliance.home import home
    from appliance.machine.detect import this_machine
    from appliance.provision.trainer_env import trainer_ready

    machine = this_machine()
    gpus = ", ".join(f"{gpu.name} ({gpu.memory_gib:g} GiB)" for gpu in machine.gpus)
    checks = [
        Check("processors", True, f"{machine.cpus} cores; {gpus or 'no GPU, so training uses the CPU'}"),
        Check(
            "memory", machine.memory_gib >= _MEMORY_GIB, f"{machine.memory_gib:g} GiB; the starter needs {_MEMORY_GIB}"
        ),
        Check(
            "disk", machine.disk_gib >= _DISK_GIB, f"{machine.disk_gib:g} GiB free at {home()}; it needs {_DISK_GIB}"
        ),
        _sandbox(),
        Check("trainer", True, "installed" if trainer_ready(bool(machine.gpus)) else "the first run installs PyTorch"),
    ]
    if as_json:
        show_json({"machine": machine.model_dump(), "checks": checks})
    else:
        for check in checks:
            show(f"{'ok  ' if check.ok else 'FAIL'}  {check.name:<10}  {check.detail}")
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


def _sandbox() -> Check:
    import asyncio

    from appliance.provision.bubblewrap import find_bubblewrap
    from appliance.provision.sandbox import temporary_runtime
    from appliance.recipe.schema import Sandbox
    from appliance.sandbox.containers import ContainerRuntime

    passed_over: dict[str, ApplianceError] = {}

    async def probe() -> str:
        async with temporary_runtime(Sandbox(), lambda *_: None, passed_over) as runtime:
            assert isinstance(runtime, ContainerRuntime)
            return runtime.launcher.name

    if not find_bubblewrap():
        return Check("sandbox", True, "not tried: bubblewrap is missing or too old, and the first run installs it")
    try:
        chosen = asyncio.run(probe())
    except (ApplianceError, OSError) as error:
        return Check("sandbox", False, str(error))
    others = "".join(f"\n  {name}: {error.cause}" for name, error in passed_over.items())
    return Check("sandbox", True, f"`auto` picks {chosen}, the quickest runtime that starts here{others}")
