"""The progress of an image's pull."""

import time
from collections.abc import Sequence

from appliance.sandbox.images.manifests import Blob
from appliance.utils.progress import Progress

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
