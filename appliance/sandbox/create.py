"""Chooses a sandbox runtime by name, and checks that it works. `auto` takes only runtimes that isolate fully."""

import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.errors import ApplianceError, InfraError, SandboxError, UserError
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.sandbox.client import Limits
from appliance.sandbox.remote.runtime import RemoteRuntime
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.runtimes.apptainer import Apptainer
from appliance.sandbox.runtimes.bubblewrap import Bubblewrap
from appliance.sandbox.runtimes.container import ContainerRuntime
from appliance.sandbox.runtimes.docker import Docker, Podman
from appliance.sandbox.runtimes.landlock import Landlock
from appliance.sandbox.runtimes.launcher import Launcher
from appliance.sandbox.runtimes.proot import Proot
from appliance.sandbox.scratch import scratch_folder
from appliance.utils.files import MIB
from appliance.utils.plugins import load_plugin
from appliance.utils.progress import Progress
from appliance.utils.text import one_line

_LAUNCHERS: dict[str, Sequence[type[Launcher]]] = {
    # The quickest to start comes first. Landlock comes last, since not every task runs under it.
    "auto": (Bubblewrap, Apptainer, Podman, Docker, Landlock),
    "bubblewrap": (Bubblewrap,),
    "apptainer": (Apptainer,),
    "podman": (Podman,),
    "docker": (Docker,),
    "landlock": (Landlock,),
    "proot": (Proot,),
}
"""The container tools that each value of `sandbox.runtime` tries, in order."""
_RUNTIMES = {
    **dict.fromkeys(_LAUNCHERS, "appliance.sandbox.runtimes.container:ContainerRuntime"),
    "process": "appliance.sandbox.runtimes.process:ProcessRuntime",
}
_OPT_IN_HINT = (
    "Or opt in to less isolation (docs/sandbox.md): sandbox.runtime=proot runs images as an unprivileged user, with "
    'your network in reach; with sandbox.runtime = "process", model-written code has your rights, files and network.'
)


def runtime_class(name: str) -> type[Runtime]:
    """Return the class that a value of `sandbox.runtime` names."""
    plugin = load_plugin("sandbox.runtime", name, _RUNTIMES)
    if not (isinstance(plugin, type) and issubclass(plugin, Runtime)):
        raise UserError(
            f"sandbox.runtime = {one_line(name)!r} is not a runtime.",
            "Derive your class from appliance.sandbox.runtime.Runtime.",
        )
    return plugin


def isolation_warning(name: str) -> str:
    """Return what model-written code can reach under this value of `sandbox.runtime`, or nothing if it is isolated."""
    kinds: Sequence[type[Launcher | Runtime]] = _LAUNCHERS.get(name) or [runtime_class(name)]
    return " ".join(kind.isolation_warning for kind in kinds if kind.isolation_warning)


async def start_local_runtime(
    settings: SandboxConfig, scratch: Path, progress: Progress, passed_over: dict[str, ApplianceError] | None = None
) -> Runtime:
    """Start a runtime on this machine, and check that a sandbox works in it.

    `passed_over` is filled with why `auto` did not take each container tool that it would have preferred.
    """
    if not shutil.which("git"):
        raise InfraError("git is missing, and grading needs it.", "Install git with your package manager.")
    limits = _limits(settings)
    if settings.runtime not in _LAUNCHERS:
        return await _check_runtime(runtime_class(settings.runtime)(limits, scratch))
    failures = {} if passed_over is None else passed_over
    for tool in _LAUNCHERS[settings.runtime]:
        try:
            launcher = await tool.create(settings.parallel_pulls, scratch, progress)
            return await _check_runtime(ContainerRuntime(limits, scratch, launcher, settings.hub_mirror))
        except InfraError as error:
            failures[tool.name] = tool.explain(error)
    causes = "".join(f"\n  {name}: {error.cause}" for name, error in failures.items())
    fix = next(iter(failures.values())).fix or "Correct what it reports."
    if settings.runtime == "auto" and failures[Landlock.name].fix:
        fix += f" The runtime {Landlock.name} needs no namespaces: {failures[Landlock.name].fix}"
    if not isolation_warning(settings.runtime):
        fix += f" {_OPT_IN_HINT}"
    raise SandboxError(f"No sandbox can start here.{causes}", fix)


@asynccontextmanager
async def open_runtime(
    settings: SandboxConfig, ray: str, scratch: Path, progress: Progress, on_news: Callable[[str], None]
) -> AsyncIterator[Runtime]:
    """Open the runtime that the settings ask for.

    Sandboxes run behind the SWE-ReX servers if there are any, or else on the Ray cluster at the address `ray`, or else
    on this machine. `on_news` is told of other machines that join or are lost.
    """
    if not (settings.swerex or ray):
        yield await start_local_runtime(settings, scratch, progress)
        return
    # Imported late: a worker loads this module too, and has no use for the transports.
    from appliance.sandbox.remote.connect import connect_workers

    async with connect_workers(settings, ray, scratch, progress) as pool:
        pool.report_to(on_news)
        yield RemoteRuntime(_limits(settings), scratch, pool, settings.runtime)


@asynccontextmanager
async def temporary_runtime(settings: SandboxConfig, progress: Progress, ray: str = "") -> AsyncIterator[Runtime]:
    """Open a runtime with a scratch folder of its own, for commands outside a run."""
    with scratch_folder() as scratch:
        async with open_runtime(settings, ray, scratch, progress, on_news=progress) as runtime:
            yield runtime


@asynccontextmanager
async def runtime_for(
    tasks: Sequence[Task], settings: SandboxConfig, progress: Progress, ray: str = ""
) -> AsyncIterator[Runtime]:
    """Open a temporary runtime that reports to `progress` on the images of `tasks`."""
    async with temporary_runtime(settings, progress, ray) as runtime:
        await report_pulls(runtime, tasks, progress)
        yield runtime


async def report_pulls(runtime: Runtime, tasks: Sequence[Task], progress: Progress) -> None:
    """Tell `progress` how large the tasks' images are, and from now on how their pulls go."""
    runtime.pull_progress = progress
    pulls = await runtime.estimate_pulls([task.image for task in tasks if task.image])
    if pulls.note:
        progress(pulls.note)


def _limits(settings: SandboxConfig) -> Limits:
    return Limits(
        seconds=settings.command_timeout,
        test_seconds=settings.test_timeout,
        memory_bytes=settings.memory_mib * MIB,
        output_bytes=settings.output_kib * 1024,
        processes=settings.processes,
        cores=settings.cores,
    )


async def _check_runtime(runtime: Runtime) -> Runtime:
    async with runtime.open(Task(id="probe", problem="")) as sandbox:
        result = await sandbox.run("python -c 'import pytest' && touch written", timeout=120)
    if result.exit_code:
        raise SandboxError(f"Python does not run in the sandbox: {one_line(result.output, 600) or result.limit}")
    return runtime
