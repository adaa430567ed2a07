"""Prefetching a run's images in the order in which it needs them, while it trains on the first ones."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

from appliance.errors import ApplianceError
from appliance.recipe.schema import Recipe
from appliance.rollout.task_sampler import epoch_order
from appliance.sandbox.runtime import Runtime
from appliance.store.writer import Writer
from appliance.tasks.disk_index import RunTasks
from appliance.utils.text import one_line, without_credentials

_SETUP_STEP = "images"


@asynccontextmanager
async def prefetch_images(
    recipe: Recipe, tasks: RunTasks, runtime: Runtime, store: Writer
) -> AsyncIterator[asyncio.Event]:
    """Pull the run's images in the background. Yields an event that is set once the first pull has ended."""
    first_pulled = asyncio.Event()
    images = needed_images(recipe, tasks) if runtime.pulls_images else []
    if not images:
        first_pulled.set()
        yield first_pulled
        return
    store.add_setup(_SETUP_STEP, f"Get the images ({len(images)})")
    store.set_setup_state(_SETUP_STEP, "running")
    estimate = await runtime.estimate_pulls(images)
    if estimate.note:
        store.alert(_SETUP_STEP, estimate.note)
    puller = _ImagePuller(runtime, images, store, first_pulled)
    pulling = asyncio.create_task(puller.run(recipe.sandbox.parallel_pulls))
    try:
        yield first_pulled
    finally:
        pulling.cancel()


def needed_images(recipe: Recipe, tasks: RunTasks) -> list[str]:
    """Return the images that the run will use, in the order in which it needs them.

    A short run reaches only some of its training tasks. The held-out tasks' images follow those of the first step,
    since the first evaluation must be over by the end of that step.
    """
    train = recipe.train
    reached = min(train.steps * train.groups, len(tasks.train))
    order = itertools.islice(epoch_order(tasks.train, train.seed, used=()), reached)
    training = [task.image for _, task in order]
    held_out = [task.image for task in tasks.held_out]
    images = training[: train.groups] + held_out + training[train.groups :]
    return list(dict.fromkeys(image for image in images if image))


class _ImagePuller:
    """Pulls images in their order, a few at once, and shows the progress as a set-up step."""

    def __init__(self, runtime: Runtime, images: Sequence[str], store: Writer, first_pulled: asyncio.Event) -> None:
        self._runtime = runtime
        self._images = images
        self._store = store
        self._first_pulled = first_pulled
        self._pulls_ended = 0
        self._last_shown = 0.0

    async def run(self, parallel: int) -> None:
        self._runtime.pull_progress = self._show_progress
        waiting = iter(self._images)
        try:
            await asyncio.gather(*(self._pull_from(waiting) for _ in range(parallel)))
        finally:
            self._first_pulled.set()
        self._store.set_setup_state(_SETUP_STEP, "done")

    async def _pull_from(self, waiting: Iterator[str]) -> None:
        for image in waiting:
            # Admission asks for the image again, and reports a failure with the task's name.
            with suppress(ApplianceError):
                await self._runtime.pull_image(image)
            self._pulls_ended += 1
            if not self._first_pulled.is_set():
                self._first_pulled.set()
                self._store.set_setup_state(_SETUP_STEP, "background")

    def _show_progress(self, detail: str, done: int = 0, total: int = 0) -> None:
        if time.monotonic() - self._last_shown > 0.5:
            self._last_shown = time.monotonic()
            text = f"{self._pulls_ended} of {len(self._images)} images. {one_line(without_credentials(detail))}"
            self._store.set_setup_progress(_SETUP_STEP, text, done, total)
