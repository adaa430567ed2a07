"""Choosing a sandbox runtime and proving that it works. There is never a silent fallback."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.errors import InfraError, SandboxError
from appliance.files import MIB
from appliance.home import home
from appliance.plugins import load_plugin
from appliance.progress import Progress
from appliance.provision.bubblewrap import ensure_bubblewrap
from appliance.recipe.schema import Sandbox
from appliance.records import Task
from appliance.sandbox.bubblewrap import BubblewrapRuntime
from appliance.sandbox.client import Limits
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.workspace import remove_tree
from appliance.text import one_line

_RUNTIMES = {
    "auto": "appliance.sandbox.bubblewrap:BubblewrapRuntime",
    "bubblewrap": "appliance.sandbox.bubblewrap:BubblewrapRuntime",
    "process": "appliance.sandbox.process:ProcessRuntime",
}
OPT_IN = (
    'Or opt in to no isolation at all with sandbox.runtime = "process" (on the command line: '
    "sandbox.runtime=process). Model-written code then runs with your rights, files and network."
)
_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "65536"),
}


def runtime_class(name: str) -> type[Runtime]:
    found: type[Runtime] = load_plugin("sandbox.runtime", name, _RUNTIMES)
    return found


async def working_runtime(settings: Sandbox, scratch: Path, progress: Progress) -> Runtime:
    if not shutil.which("git"):
        raise InfraError("git is missing, and grading needs it.", "Install git with your package manager.")
    limits = Limits(settings.command_timeout, settings.memory_mib * MIB, settings.output_kib << 10, settings.processes)
    chosen = runtime_class(settings.runtime)
    if chosen is not BubblewrapRuntime:
        return await _proven(chosen(limits, scratch))
    try:
        program = await asyncio.to_thread(ensure_bubblewrap, progress)
    except InfraError as error:
        raise SandboxError(error.cause, f"{error.fix} {OPT_IN}") from error
    try:
        return await _proven(BubblewrapRuntime(limits, scratch, program))
    except SandboxError as error:
        why, fix = _diagnosis(error.cause)
        said = error.cause.removeprefix("The sandbox ended: ")
        raise SandboxError(f"No sandbox can start here: {why} ({said})", f"{fix} {OPT_IN}") from error


@asynccontextmanager
async def temporary_runtime(settings: Sandbox, progress: Progress) -> AsyncIterator[Runtime]:
    """For commands outside a run."""
    (home() / "scratch").mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=home() / "scratch"))
    try:
        yield await working_runtime(settings, scratch, progress)
    finally:
        remove_tree(scratch)


async def _proven(runtime: Runtime) -> Runtime:
    async with runtime.open(Task(id="probe", problem="")) as sandbox:
        done = await sandbox.run("python -c 'import pytest' && touch written", timeout=120)
    if done.exit_code:
        raise SandboxError(f"Python does not run in the sandbox: {one_line(done.output, 600) or done.limit}")
    return runtime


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
