"""The runtime that spreads sandboxes over a pool of workers."""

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

_TASK_FIELDS = (
    "id",
    "image",
    "install_command",
    "keep_install",
    "workdir",
    "activate",
    "setup_patch",
    "setup_command",
    "hidden_paths",
)
"""All that a worker is told of a task, which is what it needs to open a sandbox."""
_MAX_BUNDLES = 32
"""How many repositories, at one commit each, stay packed."""


class RemoteRuntime(Runtime):
    """Opens each sandbox on one of a pool of other machines. `name` is the runtime that those machines use."""

    shows_folders = True

    def __init__(self, limits: Limits, scratch: Path, pool: WorkerPool, name: str) -> None:
        super().__init__(limits, scratch)
        self.name = f"{name} elsewhere"
        self.pool = pool
        self._folders: SingleFlight[Bundle] = SingleFlight()
        self._repositories: AsyncLRU[Bundle] = AsyncLRU(_MAX_BUNDLES, lambda old: remove_tree(old.archive.parent))

    @property
    def cpus(self) -> int:
        return max(1, sum(worker.cpus for worker in self.pool.workers))

    def headroom(self) -> AbstractAsyncContextManager[None]:
        """Do not wait here, since each worker waits for room on its own machine."""
        return nullcontext()

    def with_mounts(self, mounts: Sequence[Mount]) -> tuple[Runtime, list[str]]:
        self.pool.gateway_sockets += [str(mount.source / "socket") for mount in mounts if mount.target == GATEWAY_MOUNT]
        return super().with_mounts(mounts)

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        repository = (task.repo_path, task.base_commit, task.file)
        worker = await self.pool.choose_worker(hash(task.image or repository))
        worker.sandboxes += 1
        try:
            request: dict[str, object] = {"task": {name: getattr(task, name) for name in _TASK_FIELDS}}
            if task.repo_path and not task.image:
                pack = partial(asyncio.to_thread, repository_bundle, task, self.scratch)
                async with self._repositories.using(repository, pack) as bundle:
                    request["repository"] = await worker.deliver(bundle)
            request["mounts"] = {mount.target: await self._deliver_mount(mount, worker) for mount in self.mounts}
            async with worker.open(request, self.limits) as sandbox:
                yield sandbox
        finally:
            worker.sandboxes -= 1

    async def _deliver_mount(self, mount: Mount, worker: WorkerClient) -> str | int:
        """Make a mount available to a worker. Return the gateway socket's index, or the digest of a folder's bundle."""
        if mount.target == GATEWAY_MOUNT:
            return self.pool.gateway_sockets.index(str(mount.source / "socket"))
        pack = partial(asyncio.to_thread, folder_bundle, mount.source, self.scratch)
        return await worker.deliver(await self._folders.get(mount.source, pack))
