"""Getting a run's images in the order that it needs them, while it trains on the first."""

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

_STEP = "images"


@asynccontextmanager
async def prefetch_images(
    recipe: Recipe, tasks: RunTasks, runtime: Runtime, store: Writer
) -> AsyncIterator[asyncio.Event]:
    """The event is set once the first pull has ended."""
    first = asyncio.Event()
    if not runtime.pulls_images or not (images := needed_images(recipe, tasks)):
        first.set()
        yield first
        return
    store.add_setup(_STEP, f"Get the images ({len(images)})")
    store.setup_state(_STEP, "running")
    if note := (await runtime.estimate_pulls(images)).note:
        store.alert(_STEP, note)
    work = asyncio.create_task(_Pulls(runtime, images, store, first).run(recipe.sandbox.parallel_pulls))
    try:
        yield first
    finally:
        work.cancel()


def needed_images(recipe: Recipe, tasks: RunTasks) -> list[str]:
    """A short run reaches few of its tasks. The evaluation needs all of its own by the end of the first step."""
    train = recipe.train
    reached = min(train.steps * train.groups, len(tasks.train))
    order = [task.image for _, task in itertools.islice(epoch_order(tasks.train, train.seed, ()), reached)]
    order[train.groups : train.groups] = [task.image for task in tasks.held_out]
    return list(dict.fromkeys(filter(None, order)))


class _Pulls:
    def __init__(self, runtime: Runtime, images: Sequence[str], store: Writer, first: asyncio.Event) -> None:
        self._runtime = runtime
        self._images = images
        self._store = store
        self._first = first
        self._ended = 0
        self._shown = 0.0

    async def run(self, parallel: int) -> None:
        self._runtime.pull_progress = self._progress
        waiting = iter(self._images)
        try:
            await asyncio.gather(*(self._work(waiting) for _ in range(parallel)))
        finally:
            self._first.set()
        self._store.setup_state(_STEP, "done")

    async def _work(self, waiting: Iterator[str]) -> None:
        for image in waiting:
            # Admission asks for the image again, and reports a failure with the task's name.
            with suppress(ApplianceError):
                await self._runtime.pull_image(image)
            self._ended += 1
            if not self._first.is_set():
                self._first.set()
                self._store.setup_state(_STEP, "background")

    def _progress(self, detail: str, done: int = 0, total: int = 0) -> None:
        if time.monotonic() - self._shown > 0.5:
            self._shown = time.monotonic()
            text = f"{self._ended} of {len(self._images)} images. {one_line(without_credentials(detail))}"
            self._store.setup_progress(_STEP, text, done, total)
