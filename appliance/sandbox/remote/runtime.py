"""The runtime that spreads sandboxes over a fleet. Of a task, a station hears only what it needs to open one."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

from appliance.records import Task
from appliance.sandbox.client import Limits, Sandbox
from appliance.sandbox.remote.bundles import Bundle, folder_bundle, repository_bundle
from appliance.sandbox.remote.pool import WorkerPool
from appliance.sandbox.remote.worker_client import WorkerClient
from appliance.sandbox.runtime import GATEWAY_MOUNT, AsyncLRU, Mount, Runtime, SingleFlight
from appliance.utils.files import remove_tree

_TOLD = "id image install_command keep_install workdir activate setup_patch setup_command hidden_paths"
_PACKED = 32
"""How many repositories, at one commit each, stay packed."""


class RemoteRuntime(Runtime):
    """Opens each sandbox on one of a pool of other machines. `name` is the runtime that those machines use."""

    shows_folders = True

    def __init__(self, limits: Limits, scratch: Path, pool: WorkerPool, name: str) -> None:
        super().__init__(limits, scratch)
        self.name = f"{name} elsewhere"
        self.pool = pool
        self._parcels: SingleFlight[Bundle] = SingleFlight()
        self._repositories: AsyncLRU[Bundle] = AsyncLRU(_PACKED, lambda old: remove_tree(old.archive.parent))

    @property
    def cpus(self) -> int:
        return max(1, sum(each.cpus for each in self.pool.machines))

    def headroom(self) -> AbstractAsyncContextManager[None]:
        """Each worker waits for room on its own machine."""
        return nullcontext()

    def with_mounts(self, mounts: Sequence[Mount]) -> tuple[Runtime, list[str]]:
        self.pool.doors += [str(mount.source / "socket") for mount in mounts if mount.target == GATEWAY_MOUNT]
        return super().with_mounts(mounts)

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        repository = (task.repo_path, task.base_commit, task.file)
        machine = await self.pool.machine_for(hash(task.image or repository))
        machine.sandboxes += 1
        try:
            order: dict[str, object] = {"task": {name: getattr(task, name) for name in _TOLD.split()}}
            if task.repo_path and not task.image:
                pack = partial(asyncio.to_thread, repository_bundle, task, self.scratch)
                async with self._repositories.using(repository, pack) as parcel:
                    order["repository"] = await machine.deliver(parcel)
            order["shown"] = {mount.target: await self._brought(mount, machine) for mount in self.mounts}
            async with machine.open(order, self.limits) as sandbox:
                yield sandbox
        finally:
            machine.sandboxes -= 1

    async def _brought(self, mount: Mount, machine: WorkerClient) -> str | int:
        """The number of a door, or the digest of a folder."""
        if mount.target == GATEWAY_MOUNT:
            return self.pool.doors.index(str(mount.source / "socket"))
        pack = partial(asyncio.to_thread, folder_bundle, mount.source, self.scratch)
        return await machine.deliver(await self._parcels.get(mount.source, pack))
