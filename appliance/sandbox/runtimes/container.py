"""The runtime that all launchers share: one guest process in a fresh container."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from appliance.errors import InfraError, TaskError
from appliance.machine.detect import GIB
from appliance.records import Task
from appliance.sandbox.client import Limits, Sandbox, start_guest
from appliance.sandbox.guest_bundle import GUEST_BUNDLE, build_guest_bundle
from appliance.sandbox.images.reference import DOCKER_HUB, parse_reference
from appliance.sandbox.images.store import Estimate
from appliance.sandbox.runtime import ImagePulls, Mount, Runtime, SingleFlight
from appliance.sandbox.runtimes.host_tasks import HostTasks
from appliance.sandbox.runtimes.image_tasks import ImageTasks
from appliance.sandbox.runtimes.launcher import ContainerSpec, Launcher, RootFs
from appliance.utils.paths import home


class ContainerRuntime(Runtime):
    """Opens each sandbox as a fresh container on this machine, through a `Launcher`."""

    shows_folders = True
    pulls_images = True

    def __init__(self, limits: Limits, scratch: Path, launcher: Launcher, hub_mirror: str = "") -> None:
        super().__init__(limits, scratch)
        self.name = launcher.name
        self.launcher = launcher
        self._hub_mirror = hub_mirror
        self._guest_bundle: SingleFlight[Path] = SingleFlight()
        self._roots: SingleFlight[RootFs] = SingleFlight()
        self._host_tasks = HostTasks(launcher, self._start, scratch)
        self._image_tasks = ImageTasks(self.fetch, self._start, scratch)

    def open(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        return (self._image_tasks if task.image else self._host_tasks).open(task, self.mounts)

    async def pull_image(self, reference: str) -> str:
        return (await self.fetch(reference)).digest

    async def estimate_pulls(self, references: Sequence[str]) -> ImagePulls:
        if not references:
            return ImagePulls()
        storage = await self.launcher.storage()
        place = storage or home()
        try:
            located = [self.located(reference) for reference in references]
            found = await self.launcher.estimate(located)
        except (InfraError, TaskError):
            # The pulls themselves will say what is wrong.
            return ImagePulls(references, place)
        note = self._pull_note(found, own_storage=storage is not None) if found.images else ""
        return ImagePulls(located[: found.images], place, found.disk_bytes / GIB, note)

    def _pull_note(self, found: Estimate, own_storage: bool) -> str:
        note = (
            f"Images to pull: {found.images}, an estimated {found.download_bytes / GIB:.1f} GiB to download "
            f"and {found.disk_bytes / GIB:.1f} GiB"
        )
        if own_storage:
            return f"{note} in {self.name}'s own storage."
        note += f" on disk, where {found.free_bytes / GIB:.1f} GiB are free."
        if found.disk_bytes > found.free_bytes:
            note += " Tasks whose images do not fit will be passed over: set tasks.limit, or make room."
        return note

    async def outside_storage(self) -> Path | None:
        return await self.launcher.storage()

    async def remove_leftovers(self) -> int:
        return await self.launcher.remove_leftovers()

    async def fetch(self, reference: str) -> RootFs:
        return await self._roots.get(
            reference, lambda: self.launcher.fetch(self.located(reference), self.pull_progress)
        )

    def located(self, reference: str) -> str:
        if self._hub_mirror and (name := parse_reference(reference)).registry == DOCKER_HUB:
            return self._hub_mirror.rstrip("/") + str(name).removeprefix(DOCKER_HUB)
        return reference

    @asynccontextmanager
    async def _start(self, spec: ContainerSpec, variables: dict[str, str]) -> AsyncIterator[Sandbox]:
        kit = await self._guest_bundle.get(None, lambda: asyncio.to_thread(build_guest_bundle))
        async with self.launcher.launch(replace(spec, mounts=[*spec.mounts, Mount(kit, GUEST_BUNDLE)])) as launch:
            user = {} if launch.user is None else {"user": launch.user, "group": launch.user, "extra_groups": []}
            async with start_guest(launch.command, self.limits, launch.environment, **user) as sandbox:
                if launch.seccomp:
                    await sandbox.call("restrict", launch.seccomp)
                try:
                    await sandbox.configure(spec.workdir, variables, launch.in_memory)
                except OSError as error:
                    raise TaskError(
                        f"The image has no folder {spec.workdir}.", "Set the task's `workdir` to its repository."
                    ) from error
                yield sandbox
