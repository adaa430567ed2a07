"""Apptainer, for clusters that allow nothing else. Each image is packed into a SIF file once."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from appliance.sandbox.guest_bundle import guest_command
from appliance.sandbox.images.store import Estimate, Image, ImageStore
from appliance.sandbox.runtime import Mount, SingleFlight
from appliance.sandbox.runtimes.launcher import ContainerLaunch, ContainerSpec, RootFs, StoreLauncher, mount_option
from appliance.sandbox.runtimes.tools import output_of
from appliance.sandbox.scratch import private_folder
from appliance.utils.files import remove_tree
from appliance.utils.progress import Progress

# A cluster's own settings would mount its shared file systems.
_ISOLATION = "--containall --no-init --no-eval --no-privs --no-mount home,cwd,tmp,hostfs,bind-paths --pwd /"
_PACK_SECONDS = 3600


class Apptainer(StoreLauncher):
    name = "apptainer"
    overlays = False

    def __init__(self, program: Path, store: ImageStore, scratch: Path) -> None:
        super().__init__(program, store, scratch)
        self._packed: SingleFlight[Path] = SingleFlight()
        self._unpacked: dict[str, Path] = {}
        # APPTAINER_BIND and its like stay out. The tools that it calls may lie beside it.
        path = f"{program.parent}:{os.environ.get('PATH', os.defpath)}"
        self._environment = {"PATH": path, "HOME": str(scratch)}

    async def fetch(self, reference: str, progress: Progress) -> RootFs:
        image = await self.store.pull(reference, progress)
        path = image.rootfs
        # A user who may not use FUSE cannot mount a SIF file.
        if os.geteuid() == 0 or os.access("/dev/fuse", os.W_OK):
            path = await self._packed.get(image.digest, lambda: self._pack(image, progress))
        self._unpacked[str(path)] = image.rootfs
        return RootFs(str(path), image.digest, image.environment, image.workdir)

    async def estimate(self, references: Sequence[str]) -> Estimate:
        # A SIF file is about the size of the download, and shares nothing.
        found = await super().estimate(references)
        return replace(found, disk_bytes=found.disk_bytes + found.download_bytes)

    async def _pack(self, image: Image, progress: Progress) -> Path:
        if (final := image.folder / "image.sif").exists():
            return final
        progress(f"Packing {image.reference} for Apptainer")
        folder = private_folder(self._scratch)
        try:
            build = [self._program, "build", "--mksquashfs-args", "-comp zstd -Xcompression-level 1"]
            environment = self._environment | {"APPTAINER_TMPDIR": str(folder)}
            await output_of(
                *build, f"{folder}/image.sif", str(image.rootfs), seconds=_PACK_SECONDS, environment=environment
            )
            await output_of("mv", f"{folder}/image.sif", f"{final}.{os.getpid()}", seconds=_PACK_SECONDS)
            os.replace(f"{final}.{os.getpid()}", final)
        finally:
            await asyncio.to_thread(remove_tree, folder)
        return final

    @asynccontextmanager
    async def launch(self, spec: ContainerSpec) -> AsyncIterator[ContainerLaunch]:
        # Apptainer's own writable layer holds 64 MB.
        folder = private_folder(self._scratch)
        try:
            layer = folder / "layer"
            # For an ordinary user, Apptainer does not make the places that an image lacks.
            for name in ("work", "upper/dev", "upper/proc", "upper/sys"):
                (layer / name).mkdir(parents=True)
            mounts = [*await self._own_repository(spec, folder), *spec.mounts]
            words = [self._program, "--silent", "exec", *_ISOLATION.split(), "--overlay", str(layer)]
            words += [] if spec.network else ["--net", "--network", "none", "--hostname", "sandbox"]
            words += [word for mount in mounts for word in ("--mount", mount_option(mount))]
            yield ContainerLaunch(
                [*words, spec.root.handle, *guest_command("sealed")], self._environment, in_memory=["/dev/shm"]
            )
        finally:
            await asyncio.shield(asyncio.to_thread(remove_tree, folder))

    async def _own_repository(self, spec: ContainerSpec, folder: Path) -> list[Mount]:
        """In an ordinary user's overlay, a folder of the image cannot be removed. So the repository is a copy."""
        if os.geteuid() == 0 or not (root := self._unpacked.get(spec.root.handle)):
            return []
        if not (source := Path(f"{root}{spec.workdir}").resolve()).is_dir() or not source.is_relative_to(
            root.resolve()
        ):
            return []
        await output_of("cp", "-a", "--reflink=auto", str(source), f"{folder}/repository", seconds=_PACK_SECONDS)
        return [Mount(folder / "repository", spec.workdir, writable=True)]
