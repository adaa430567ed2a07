"""Getting an image's layers and its rootfs into the store, each once, whoever else wants them."""

import asyncio
import json
import os
import sys
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, TypeVar

from appliance.errors import InfraError
from appliance.sandbox.images import worker
from appliance.sandbox.images.download import Meter, download, size_so_far
from appliance.sandbox.images.layout import ImageRecord, Layout
from appliance.sandbox.images.locks import held, held_if_free
from appliance.sandbox.images.manifests import Blob, Manifest, fetch_config, unusable
from appliance.sandbox.images.reference import Reference
from appliance.sandbox.images.registry import Repository
from appliance.sandbox.images.sizes import folder_bytes, size_text, unpacked_bytes
from appliance.utils.files import MIB
from appliance.utils.paths import PACKAGE
from appliance.utils.progress import Progress
from appliance.utils.text import one_line

T = TypeVar("T")
DISK_FIX = "Free some disk, as with `appliance images prune --unused-days 7`, or set APPLIANCE_HOME to a larger one."
_DOWNLOADS_PER_IMAGE = 3
# The run that wants the image has its own files to write.
_SPARE_BYTES = 512 * MIB


class Builder:
    def __init__(self, layout: Layout, parallel: int) -> None:
        self._layout = layout
        self._workers = asyncio.Semaphore(min(parallel, len(os.sched_getaffinity(0))))
        self._promised: dict[object, dict[str, int]] = {}

    async def build(self, repository: Repository, manifest: Manifest, progress: Progress) -> None:
        """The caller has claimed the image and its layers."""
        layout, reference, key = self._layout, repository.reference, manifest.config.key
        async with held(layout.locks / key, f"another pull of {reference}", progress) as lock:
            if layout.image(key):
                return
            config = await fetch_config(repository, manifest, progress)
            await self._clear_leftovers()
            missing = list({layer.key: layer for layer in manifest.layers if not layout.layer(layer.key)}.values())
            meter, downloads = Meter(progress, missing), asyncio.Semaphore(_DOWNLOADS_PER_IMAGE)
            with self._room_for(reference, manifest, missing):
                await together(self._add_layer(repository, layer, meter, downloads) for layer in missing)
                keys = [layer.key for layer in manifest.layers]
                if [record and record.diff_id for record in map(layout.layer, keys)] != config.rootfs.diff_ids:
                    raise unusable(reference, "its layers are not the ones that its config lists")
                meter.say(f"Unpacking {reference}")
                await self._work(reference, key, lock, ImageRecord(keys, config.environment, config.workdir))

    async def _add_layer(self, repository: Repository, layer: Blob, meter: Meter, downloads: asyncio.Semaphore) -> None:
        reference, blob = repository.reference, self._layout.downloads / layer.key
        async with held(self._layout.locks / layer.key, f"a layer that {reference} shares", meter.say) as lock:
            if not self._layout.layer(layer.key):
                async with downloads:
                    await download(repository, layer, blob, meter)
                meter.count(layer, layer.size, f"Unpacking {reference}")
                await self._work(reference, layer.key, lock)
            meter.count(layer, layer.size, f"Unpacking {reference}")
            await asyncio.to_thread(blob.unlink, missing_ok=True)

    async def _clear_leftovers(self) -> None:
        for folder in list(self._layout.work.iterdir()):
            with held_if_free(self._layout.locks / folder.name) as lock:
                if lock is not None:
                    self._layout.discard(folder)
        await asyncio.to_thread(self._layout.empty_trash)

    @contextmanager
    def _room_for(self, reference: Reference, manifest: Manifest, missing: Sequence[Blob]) -> Iterator[None]:
        layout = self._layout
        needs = {
            each.key: each.size - size_so_far(layout.downloads / each.key) + unpacked_bytes(each) for each in missing
        }
        needs[manifest.config.key] = folder_bytes(manifest)
        others = {key: size for pull in self._promised.values() for key, size in pull.items() if key not in needs}
        promised, free = sum(size for key, size in others.items() if not layout.layer(key)), layout.free_bytes()
        if sum(needs.values()) + promised + _SPARE_BYTES > free:
            beside = f", beside {size_text(promised)} for other pulls" if promised else ""
            raise InfraError(
                f"The image {reference} needs about {size_text(sum(needs.values()))} of disk and "
                f"{size_text(_SPARE_BYTES)} to spare{beside}, but {layout.root} has {size_text(free)} free.",
                DISK_FIX,
            )
        self._promised[reference] = needs
        try:
            yield
        finally:
            del self._promised[reference]

    async def _work(self, reference: Reference, key: str, lock: int, image: ImageRecord | None = None) -> None:
        layout = self._layout
        layout.discard(layout.work / key)
        async with self._workers:
            status, said = await _run_worker(
                {"root": str(layout.root), "key": key, "image": image and asdict(image)}, lock
            )
        if status == worker.UNUSABLE:
            (layout.downloads / key).unlink(missing_ok=True)
            raise unusable(reference, said)
        if status == worker.DISK_TROUBLE:
            raise InfraError(f"Cannot unpack {reference} in {layout.root}: {said}.", DISK_FIX)
        if status:
            raise InfraError(f"The process that unpacks {reference} ended with status {status}. {said}".strip())


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """As gather, but a failure ends the others, and is raised bare."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def _run_worker(job: dict[str, object], lock: int) -> tuple[int, str]:
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-X", "utf8", "-m", worker.__name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": path},
        # If we are killed, the lock is held until the worker has noticed.
        pass_fds=[lock],
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(json.dumps(job).encode() + b"\n")
        said = await process.stdout.read()
        return await process.wait(), one_line(said.decode(errors="replace"), 600)
    finally:
        process.stdin.close()
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
