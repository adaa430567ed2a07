"""The runtime that all launchers share: one guest process in a fresh container."""

import asyncio
import copy
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from appliance.errors import TaskError
from appliance.records import Task
from appliance.sandbox.client import Limits, Sandbox, start_guest
from appliance.sandbox.guest_bundle import GUEST_BUNDLE, build_guest_bundle
from appliance.sandbox.images.reference import DOCKER_HUB, parse_reference
from appliance.sandbox.runtime import Runtime, SingleFlight
from appliance.sandbox.runtimes.host_tasks import HostTasks
from appliance.sandbox.runtimes.image_tasks import ImageTasks
from appliance.sandbox.runtimes.launcher import ContainerSpec, Launcher, Mount, RootFs
from appliance.utils.progress import Progress


class ContainerRuntime:
    def __init__(self, limits: Limits, scratch: Path, launcher: Launcher, hub_mirror: str = "") -> None:
        self._hub_mirror = hub_mirror
        self.launcher = launcher
        self.progress: Progress = lambda *_, **__: None
        """Hears how pulls are getting on."""
        self._limits = limits
        self._shown: Sequence[Mount] = ()
        self._kit: SingleFlight[Path] = SingleFlight()
        self._roots: SingleFlight[RootFs] = SingleFlight()
        self._host_tasks = HostTasks(launcher, self._start, scratch)
        self._image_tasks = ImageTasks(self.fetch, self._start, scratch)

    def open(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        return (self._image_tasks if task.image else self._host_tasks).open(task, self._shown)

    def showing(self, mounts: Sequence[Mount]) -> tuple[Runtime, list[str]]:
        # The copy shares the images and tasks that have been prepared.
        other = copy.copy(self)
        other._shown = mounts
        return other, [mount.target for mount in mounts]

    async def fetch(self, reference: str) -> RootFs:
        return await self._roots.get(reference, lambda: self.launcher.fetch(self.located(reference), self.progress))

    def located(self, reference: str) -> str:
        if self._hub_mirror and (name := parse_reference(reference)).registry == DOCKER_HUB:
            return self._hub_mirror.rstrip("/") + str(name).removeprefix(DOCKER_HUB)
        return reference

    @asynccontextmanager
    async def _start(self, spec: ContainerSpec, variables: dict[str, str]) -> AsyncIterator[Sandbox]:
        kit = await self._kit.get(None, lambda: asyncio.to_thread(build_guest_bundle))
        async with self.launcher.launch(replace(spec, mounts=[*spec.mounts, Mount(kit, GUEST_BUNDLE)])) as launch:
            user = {} if launch.user is None else {"user": launch.user, "group": launch.user, "extra_groups": []}
            async with start_guest(launch.command, self._limits, launch.environment, **user) as sandbox:
                if launch.seccomp:
                    await sandbox.call("restrict", launch.seccomp)
                try:
                    await sandbox.configure(spec.workdir, variables, launch.in_memory)
                except OSError as error:
                    raise TaskError(
                        f"The image has no folder {spec.workdir}.", "Set the task's `workdir` to its repository."
                    ) from error
                yield sandbox
