"""The default launcher: Linux namespaces, set up by bubblewrap, with a copy-on-write layer in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.errors import InfraError, SandboxError
from appliance.install.bubblewrap import ensure_bubblewrap
from appliance.sandbox.guest_bundle import guest_command
from appliance.sandbox.runtimes.launcher import ContainerLaunch, ContainerSpec, StoreLauncher
from appliance.utils.progress import Progress

_ISOLATION = "--unshare-all --unshare-user --die-with-parent --new-session --as-pid-1 --cap-drop ALL --uid 0 --gid 0"


_NAMESPACE_SYSCTLS = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "65536"),
}
"""For each sysctl, the value that forbids user namespaces and the value that allows them."""


class Bubblewrap(StoreLauncher):
    """Runs containers through the `bwrap` command, which we install if it is missing."""

    name = "bubblewrap"
    overlays = True

    @classmethod
    async def find_program(cls, progress: Progress) -> Path:
        return await asyncio.to_thread(ensure_bubblewrap, progress)

    @classmethod
    def explain(cls, error: InfraError) -> InfraError:
        if not isinstance(error, SandboxError):
            return error
        why, fix = _diagnose(error.cause)
        return SandboxError(f"{why} ({error.cause.removeprefix('The sandbox ended: ')})", fix)

    @asynccontextmanager
    async def launch(self, spec: ContainerSpec) -> AsyncIterator[ContainerLaunch]:
        command = [self._program, *_ISOLATION.split(), "--hostname", "sandbox"]
        if spec.network:
            command.append("--share-net")
        if spec.root.digest:
            command += ["--overlay-src", spec.root.handle, "--tmp-overlay", "/"]
            in_memory = ["/", "/dev/shm"]
        else:
            command += ["--ro-bind", spec.root.handle, "/", "--tmpfs", "/tmp"]
            in_memory = ["/tmp", "/dev/shm"]
        command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        for mount in spec.mounts:
            command += ["--bind" if mount.writable else "--ro-bind", str(mount.source), mount.target]
        if spec.workspace:
            command += ["--overlay-src", str(spec.workspace), "--tmp-overlay", spec.workdir]
            in_memory.append(spec.workdir)
        yield ContainerLaunch([*command, "--chdir", "/", *guest_command("sealed")], in_memory=in_memory)


def _diagnose(error_text: str) -> tuple[str, str]:
    """Return the likely reason why bubblewrap failed, and the fix."""
    for name, (off, on) in _NAMESPACE_SYSCTLS.items():
        path = Path("/proc/sys", *name.split("."))
        if path.exists() and path.read_text().strip() == off:
            return f"user namespaces are restricted by {name} = {off}.", f"Run `sudo sysctl -w {name}={on}`."
    if "overlay" in error_text:
        return (
            "overlay mounts fail.",
            "Use Linux 5.11 or newer, and put APPLIANCE_HOME on a local disk rather than NFS or FUSE.",
        )
    if any(word in error_text for word in ("namespace", "mount", "uid map", "not permitted", "ermission")):
        return (
            "user namespaces are absent or restricted, as they are in most containers.",
            "Start the container with --privileged, or use a virtual machine or the host itself.",
        )
    return "bubblewrap fails.", "Correct what it reports."
