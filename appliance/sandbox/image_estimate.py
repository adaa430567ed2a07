"""Saying how much disk a set of images will take, before any is pulled."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from appliance.errors import InfraError, TaskError
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.images.store import Estimate, ImageStore
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.runtimes.container import ContainerRuntime
from appliance.sandbox.runtimes.docker import Docker
from appliance.sandbox.runtimes.launcher import StoreLauncher
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_GIB = 1 << 30


@asynccontextmanager
async def runtime_for(
    tasks: Sequence[Task], settings: SandboxConfig, progress: Progress, ray: str = ""
) -> AsyncIterator[Runtime]:
    """For commands outside a run. It reports the estimate, and then the pulls."""
    async with temporary_runtime(settings, progress, ray) as runtime:
        if isinstance(runtime, ContainerRuntime) and (images := [task.image for task in tasks if task.image]):
            runtime.progress = progress
            if note := await disk_note(runtime, images):
                progress(note)
        yield runtime


async def disk_note(runtime: ContainerRuntime, images: Sequence[str]) -> str:
    """Empty if all are there, or if the registry does not answer. The pulls then say why."""
    if not (found := await _estimate(runtime, images)) or not found.images:
        return ""
    note = f"Images to pull: {found.images}, an estimated {found.download_bytes / _GIB:.1f} GiB to download"
    if isinstance(runtime.launcher, Docker):
        return f"{note} and {found.disk_bytes / _GIB:.1f} GiB in {runtime.launcher.name}'s own storage."
    note = f"{note} and {found.disk_bytes / _GIB:.1f} GiB on disk, where {found.free_bytes / _GIB:.1f} GiB are free."
    if found.disk_bytes > found.free_bytes:
        note += " Tasks whose images do not fit will be passed over: set tasks.limit, or make room."
    return note


async def images_to_pull(runtime: Runtime, images: Sequence[str]) -> tuple[list[str], tuple[Path, float]]:
    """As many of `images` as are lacking, and where they would take how many GiB. Without an estimate, all and 0."""
    if not isinstance(runtime, ContainerRuntime) or not images:
        return [], (home(), 0)
    located = list(map(runtime.located, images))
    place = await runtime.launcher.storage() if isinstance(runtime.launcher, Docker) else home()
    found = await _estimate(runtime, images)
    return (located[: found.images], (place, found.disk_bytes / _GIB)) if found else (located, (place, 0))


async def _estimate(runtime: ContainerRuntime, images: Sequence[str]) -> Estimate | None:
    launcher = runtime.launcher
    with suppress(InfraError, TaskError):
        images = list(map(runtime.located, images))
        if isinstance(launcher, Docker):
            images = await launcher.lacking(images)
        store = launcher.store if isinstance(launcher, StoreLauncher) else ImageStore()
        found = await store.estimate(images)
        # A SIF file is about the size of the download, and shares nothing.
        return replace(found, disk_bytes=found.disk_bytes + found.download_bytes * (launcher.name == "apptainer"))
    return None
