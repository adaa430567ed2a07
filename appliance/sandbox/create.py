"""Choosing a sandbox runtime and proving that it works. `auto` never falls back on one that isolates less."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.errors import ApplianceError, InfraError, SandboxError
from appliance.install.bubblewrap import ensure_bubblewrap
from appliance.machine.detect import this_machine
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.sandbox.client import Limits
from appliance.sandbox.images.store import ImageStore
from appliance.sandbox.remote.runtime import RemoteRuntime
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.runtimes.apptainer import Apptainer
from appliance.sandbox.runtimes.bubblewrap import Bubblewrap
from appliance.sandbox.runtimes.container import ContainerRuntime
from appliance.sandbox.runtimes.docker import Docker, Podman
from appliance.sandbox.runtimes.launcher import Launcher
from appliance.sandbox.runtimes.proot import Proot
from appliance.sandbox.scratch import scratch_folder
from appliance.utils.files import MIB
from appliance.utils.plugins import load_plugin
from appliance.utils.progress import Progress
from appliance.utils.text import one_line

ISOLATING = ("bubblewrap", "apptainer", "podman", "docker")
"""In the order that `auto` tries them: the quickest to start comes first, and the one that needs a daemon last."""
_RUNTIMES = dict.fromkeys(("auto", *ISOLATING, "proot"), "appliance.sandbox.runtimes.container:ContainerRuntime") | {
    "process": "appliance.sandbox.runtimes.process:ProcessRuntime"
}
OPT_IN = (
    "Or opt in to less isolation (docs/sandbox.md): sandbox.runtime=proot runs images as an unprivileged user, with "
    'your network in reach; with sandbox.runtime = "process", model-written code has your rights, files and network.'
)
_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "65536"),
}


def runtime_class(name: str) -> type[Runtime]:
    found: type[Runtime] = load_plugin("sandbox.runtime", name, _RUNTIMES)
    return found


async def start_local_runtime(
    settings: SandboxConfig, scratch: Path, progress: Progress, passed_over: dict[str, ApplianceError] | None = None
) -> Runtime:
    """`passed_over` is filled with why `auto` did not take each runtime that it would have preferred."""
    if not shutil.which("git"):
        raise InfraError("git is missing, and grading needs it.", "Install git with your package manager.")
    limits = _limits(settings)
    if (chosen := runtime_class(settings.runtime)) is not ContainerRuntime:
        return await _proven(chosen(limits, scratch))
    failures = {} if passed_over is None else passed_over
    for name in ISOLATING if settings.runtime == "auto" else [settings.runtime]:
        try:
            launcher = await _launcher(name, settings.parallel_pulls, scratch, progress)
            return await _proven(ContainerRuntime(limits, scratch, launcher, settings.hub_mirror))
        except InfraError as error:
            failures[name] = _explained(error) if name == "bubblewrap" and isinstance(error, SandboxError) else error
    causes = "".join(f"\n  {name}: {error.cause}" for name, error in failures.items())
    fix = next(iter(failures.values())).fix or "Correct what it reports."
    raise SandboxError(f"No sandbox can start here.{causes}", fix if "proot" in failures else f"{fix} {OPT_IN}")


@asynccontextmanager
async def open_runtime(settings: SandboxConfig, ray: str, scratch: Path, progress: Progress) -> AsyncIterator[Runtime]:
    """Behind the SWE-ReX servers, or else on the Ray cluster at the address `ray`, or else here."""
    if not (settings.swerex or ray):
        yield await start_local_runtime(settings, scratch, progress)
        return
    from appliance.sandbox.remote.connect import connect_workers

    runtime = RemoteRuntime(_limits(settings), scratch)
    async with connect_workers(settings, ray, scratch, progress) as runtime.fleet:
        yield runtime


@asynccontextmanager
async def temporary_runtime(settings: SandboxConfig, progress: Progress, ray: str = "") -> AsyncIterator[Runtime]:
    """For commands outside a run."""
    with scratch_folder() as scratch:
        async with open_runtime(settings, ray, scratch, progress) as runtime:
            if isinstance(runtime, RemoteRuntime):
                runtime.fleet.report_to(progress)
            yield runtime


def cores_of(runtime: Runtime) -> int:
    return runtime.cpus if isinstance(runtime, RemoteRuntime) else this_machine().cpus


def _limits(settings: SandboxConfig) -> Limits:
    memory, output = settings.memory_mib * MIB, settings.output_kib << 10
    return Limits(settings.command_timeout, memory, output, settings.processes, settings.cores)


async def _launcher(name: str, parallel: int, scratch: Path, progress: Progress) -> Launcher:
    if name == "bubblewrap":
        return Bubblewrap(await asyncio.to_thread(ensure_bubblewrap, progress), ImageStore(parallel), scratch)
    if not (found := shutil.which(name)):
        raise InfraError("It is not installed.", f"Install {name}, and put it on PATH.")
    program = Path(found).absolute()
    if name in ("docker", "podman"):
        return (Docker if name == "docker" else Podman)(program, parallel)
    return (Apptainer if name == "apptainer" else Proot)(program, ImageStore(parallel), scratch)


async def _proven(runtime: Runtime) -> Runtime:
    async with runtime.open(Task(id="probe", problem="")) as sandbox:
        done = await sandbox.run("python -c 'import pytest' && touch written", timeout=120)
    if done.exit_code:
        raise SandboxError(f"Python does not run in the sandbox: {one_line(done.output, 600) or done.limit}")
    return runtime


def _explained(error: SandboxError) -> SandboxError:
    why, fix = _diagnosis(error.cause)
    return SandboxError(f"{why} ({error.cause.removeprefix('The sandbox ended: ')})", fix)


def _diagnosis(said: str) -> tuple[str, str]:
    for name, (off, on) in _SWITCHES.items():
        path = Path("/proc/sys", *name.split("."))
        if path.exists() and path.read_text().strip() == off:
            return f"user namespaces are restricted by {name} = {off}.", f"Run `sudo sysctl -w {name}={on}`."
    if "overlay" in said:
        return (
            "overlay mounts fail.",
            "Use Linux 5.11 or newer, and put APPLIANCE_HOME on a local disk rather than NFS or FUSE.",
        )
    if any(word in said for word in ("namespace", "mount", "uid map", "not permitted", "ermission")):
        return (
            "user namespaces are absent or restricted, as they are in most containers.",
            "Start the container with --privileged, or use a virtual machine or the host itself.",
        )
    return "bubblewrap fails.", "Correct what it reports."
