"""What tells one runtime from another: how it keeps images, and the command that starts the guest in one."""

import csv
import io
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from appliance.sandbox.images.store import ImageStore
from appliance.utils.progress import Progress

GATEWAY, PROGRAM = "/.appliance/gateway", "/.appliance/agent"
"""Where an agent's sandbox shows the folder of the gateway's socket, and that of the agent's program."""


@dataclass(frozen=True)
class RootFs:
    """A root file system, as a launcher keeps it."""

    handle: str
    digest: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    workdir: str = ""


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    writable: bool = False

    def option(self) -> str:
        """For `--mount`, which is a line of CSV."""
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}", *["ro"] * (not self.writable)]
        csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
        return line.getvalue()


@dataclass(frozen=True)
class ContainerSpec:
    root: RootFs
    mounts: Sequence[Mount]
    workdir: str
    workspace: Path | None = None
    """For tasks without an image: a host folder, of which `workdir` is to be a private copy."""
    network: bool = False


@dataclass(frozen=True)
class ContainerLaunch:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    user: int | None = None
    in_memory: Sequence[str] = ()
    """Folders in the sandbox whose files count against its memory."""
    seccomp: bytes = b""


class Launcher(Protocol):
    name: str
    overlays: bool
    """Whether it makes `Spec.workspace` itself."""

    async def fetch(self, reference: str, progress: Progress) -> RootFs: ...

    async def adopt(self, folder: Path) -> RootFs:
        """Make a root of a small folder that never changes."""

    def launch(self, spec: ContainerSpec) -> AbstractAsyncContextManager[ContainerLaunch]: ...


class StoreLauncher:
    """The part that launchers share which run images from our own store."""

    def __init__(self, program: Path, store: ImageStore, scratch: Path) -> None:
        self._program = str(program)
        self.store = store
        self._scratch = scratch

    async def fetch(self, reference: str, progress: Progress) -> RootFs:
        image = await self.store.pull(reference, progress)
        return RootFs(str(image.rootfs), image.digest, image.environment, image.workdir)

    async def adopt(self, folder: Path) -> RootFs:
        return RootFs(str(folder))
