"""Estimates how much disk images will take, from the compressed sizes in their manifests."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from appliance.sandbox.images.manifests import Blob, ImageManifest
from appliance.utils.files import MIB

_T = TypeVar("_T")
_SAMPLE_SIZE = 10
# A manifest does not give unpacked sizes, so these two are assumptions.
_EXPANSION = 3
_FOLDERS_SHARE = 0.03


def unpacked_bytes(layer: Blob) -> int:
    return layer.size * (1 if layer.media_type.endswith("tar") else _EXPANSION)


def folder_bytes(manifest: ImageManifest) -> int:
    """Estimate the disk that an image's folders take. Images share their files, but cannot share folders."""
    return round(_FOLDERS_SHARE * sum(map(unpacked_bytes, manifest.layers)))


def sample(items: Sequence[_T]) -> list[_T]:
    """Return a few items that are spread evenly over the sequence."""
    count = min(len(items), _SAMPLE_SIZE)
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def extrapolate(manifests: Sequence[ImageManifest], images: int, stored: Callable[[Blob], bool]) -> tuple[int, int]:
    """Estimate the bytes to download and the bytes on disk for `images` images, from a sample of manifests.

    A layer that several samples share counts once. Every other layer also stands for the images outside the sample.
    """
    scale = images / max(len(manifests), 1)
    layers = {layer.key: layer for manifest in manifests for layer in manifest.layers if not stored(layer)}
    uses = Counter(key for manifest in manifests for key in {layer.key for layer in manifest.layers})
    weighted = [(layer, 1 if uses[key] > 1 else scale) for key, layer in layers.items()]
    download = sum(weight * layer.size for layer, weight in weighted)
    disk = sum(weight * unpacked_bytes(layer) for layer, weight in weighted)
    return round(download), round(disk + scale * sum(map(folder_bytes, manifests)))


def size_text(size: int) -> str:
    return f"{size / (1024 * MIB):,.1f} GiB" if size >= 1024 * MIB else f"{size / MIB:.1f} MiB"
