"""The default runtime: Linux namespaces, set up by bubblewrap, with a copy-on-write layer in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from appliance.sandbox.guest_bundle import guest_command
from appliance.sandbox.runtimes.launcher import ContainerLaunch, ContainerSpec, StoreLauncher

_ISOLATION = "--unshare-all --unshare-user --die-with-parent --new-session --as-pid-1 --cap-drop ALL --uid 0 --gid 0"


class Bubblewrap(StoreLauncher):
    name = "bubblewrap"
    overlays = True

    @asynccontextmanager
    async def launch(self, spec: ContainerSpec) -> AsyncIterator[ContainerLaunch]:
        words = [self._program, *_ISOLATION.split(), "--hostname", "sandbox", *["--share-net"] * spec.network]
        if spec.root.digest:
            words += ["--overlay-src", spec.root.handle, "--tmp-overlay", "/"]
            in_memory = ["/", "/dev/shm"]
        else:
            words += ["--ro-bind", spec.root.handle, "/", "--tmpfs", "/tmp"]
            in_memory = ["/tmp", "/dev/shm"]
        words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        for mount in spec.mounts:
            words += ["--bind" if mount.writable else "--ro-bind", str(mount.source), mount.target]
        if spec.workspace:
            words += ["--overlay-src", str(spec.workspace), "--tmp-overlay", spec.workdir]
            in_memory.append(spec.workdir)
        yield ContainerLaunch([*words, "--chdir", "/", *guest_command("sealed")], in_memory=in_memory)
