"""Downloads a layer into a file that a later try, or a later process, can resume."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from appliance.errors import InfraError
from appliance.sandbox.images.manifests import Blob
from appliance.sandbox.images.registry import RegistryRepository
from appliance.utils.hashing import file_sha256
from appliance.utils.progress import Progress
from appliance.utils.retry import TransientError, retry_with_progress

_REPORT_SECONDS = 0.25


class PullMeter:
    """The progress of one pull, added up over its layers."""

    def __init__(self, progress: Progress, layers: Sequence[Blob]) -> None:
        self._progress = progress
        self._total = sum(layer.size for layer in layers)
        self._done: dict[str, int] = {}
        self._reported = 0.0

    def report(self, detail: str, done: int = 0, total: int = 0) -> None:
        """Report an activity with the pull's own totals. It takes `done` and `total` only to fit `Progress`."""
        self._reported = time.monotonic()
        self._progress(detail, sum(self._done.values()), self._total)

    def update(self, layer: Blob, done: int, detail: str) -> None:
        """Note that `done` bytes of a layer have arrived, and report that a few times in a second."""
        self._done[layer.key] = done
        if done == layer.size or time.monotonic() - self._reported >= _REPORT_SECONDS:
            self.report(detail)


async def download(repository: RegistryRepository, layer: Blob, path: Path, meter: PullMeter) -> None:
    """Download a layer to `path`, and verify its digest. The caller holds the layer's lock."""
    reference = repository.reference

    async def attempt() -> None:
        await _append(repository, layer, path, lambda done: meter.update(layer, done, f"Downloading {reference}"))

    # Twice, since what an earlier process left may be the damaged part.
    for _ in range(2):
        await retry_with_progress(attempt, f"pull {reference}", meter.report, reached=lambda: size_so_far(path))
        if await asyncio.to_thread(file_sha256, path) == layer.key:
            return
        path.unlink()
    raise InfraError(
        f"The layer {layer.key[:12]} of {reference} arrived twice with the wrong digest.",
        "The registry's copy is damaged, or a proxy changes it. Push the image again, or try another network.",
    )


def size_so_far(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


async def _append(repository: RegistryRepository, layer: Blob, path: Path, on_bytes: Callable[[int], None]) -> None:
    with path.open("ab") as file:
        done = file.tell()
        if done >= layer.size:
            return

        def write(chunk: bytes) -> None:
            file.write(chunk)
            file.flush()

        async with repository.get(f"blobs/{layer.digest}", {"Range": f"bytes={done}-"} if done else {}) as response:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
                done = file.truncate(0)
                if response.status != 200:
                    raise TransientError(f"{response.url.host} did not send the range that was asked for")
            while done < layer.size and (chunk := await response.content.read(layer.size - done)):
                # A busy disk must not hold up the event loop.
                await asyncio.to_thread(write, chunk)
                done += len(chunk)
                on_bytes(done)
    if done < layer.size:
        raise TransientError(f"the layer {layer.key[:12]} ended after {done} of {layer.size} bytes")
