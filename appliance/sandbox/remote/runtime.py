"""The runtime that spreads sandboxes over a fleet. Of a task, a station hears only what it needs to open one."""

import asyncio
import copy
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from appliance.records import Task
from appliance.sandbox.client import Limits, Sandbox
from appliance.sandbox.remote.bundles import Bundle, folder_bundle, repository_bundle
from appliance.sandbox.remote.pool import WorkerPool
from appliance.sandbox.remote.worker_client import WorkerClient
from appliance.sandbox.runtime import AsyncLRU, Runtime, SingleFlight
from appliance.sandbox.runtimes.launcher import GATEWAY, Mount
from appliance.utils.files import remove_tree

_TOLD = "id image install_command keep_install workdir activate setup_patch setup_command hidden_paths"
_PACKED = 32
"""How many repositories, at one commit each, stay packed."""


class RemoteRuntime:
    fleet: WorkerPool

    def __init__(self, limits: Limits, scratch: Path) -> None:
        self._limits = limits
        self._scratch = scratch
        self._shown: Sequence[Mount] = ()
        self._parcels: SingleFlight[Bundle] = SingleFlight()
        self._repositories: AsyncLRU[Bundle] = AsyncLRU(_PACKED, lambda old: remove_tree(old.archive.parent))

    @property
    def cpus(self) -> int:
        return max(1, sum(each.cpus for each in self.fleet.machines))

    def showing(self, mounts: Sequence[Mount]) -> tuple[Runtime, list[str]]:
        self.fleet.doors += [str(each.source / "socket") for each in mounts if each.target == GATEWAY]
        other = copy.copy(self)
        other._shown = mounts
        return other, [mount.target for mount in mounts]

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        repository = (task.repo_path, task.base_commit, task.file)
        machine = await self.fleet.machine_for(hash(task.image or repository))
        machine.sandboxes += 1
        try:
            order: dict[str, object] = {"task": {name: getattr(task, name) for name in _TOLD.split()}}
            if task.repo_path and not task.image:
                pack = partial(asyncio.to_thread, repository_bundle, task, self._scratch)
                async with self._repositories.using(repository, pack) as parcel:
                    order["repository"] = await machine.deliver(parcel)
            order["shown"] = {mount.target: await self._brought(mount, machine) for mount in self._shown}
            async with machine.open(order, self._limits) as sandbox:
                yield sandbox
        finally:
            machine.sandboxes -= 1

    async def _brought(self, mount: Mount, machine: WorkerClient) -> str | int:
        """The number of a door, or the digest of a folder."""
        if mount.target == GATEWAY:
            return self.fleet.doors.index(str(mount.source / "socket"))
        pack = partial(asyncio.to_thread, folder_bundle, mount.source, self._scratch)
        return await machine.deliver(await self._parcels.get(mount.source, pack))
