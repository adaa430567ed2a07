import asyncio
import gc
import weakref
from unittest.mock import Mock

from appliance.utils import memory


class Cycle:
    def __init__(self):
        self.itself = self


def test_the_heap_is_trimmed_at_most_once_in_five_seconds(monkeypatch):
    clock, trims = Mock(return_value=100.0), []
    monkeypatch.setattr(memory, "time", Mock(monotonic=clock))
    monkeypatch.setattr(memory, "return_free_memory", lambda: trims.append(clock()))
    heap = memory.HeapTrimmer()
    for now in (101, 104, 106, 107, 110, 112):
        clock.return_value = now
        heap.trim_if_due()
    assert trims == [106, 112]


async def test_old_garbage_waits_for_the_timer_and_not_for_a_count_of_objects(monkeypatch):
    monkeypatch.setattr(memory, "_SHORTEST_INTERVAL_SECONDS", 0.01)
    usual, collecting = gc.get_threshold(), asyncio.create_task(memory.collect_rarely())
    await asyncio.sleep(0)
    cycle = Cycle()
    gc.collect()
    alive = weakref.ref(cycle)
    del cycle
    crowd = [[] for _ in range(max(200_000, len(gc.get_objects())))]
    assert alive() and crowd
    await asyncio.sleep(0.05)
    assert not alive()
    collecting.cancel()
    await asyncio.wait([collecting])
    assert gc.get_threshold() == usual


async def test_more_garbage_does_not_put_the_next_collection_off(monkeypatch):
    waits, clock, heaps = [], iter([0, 1, 0, 100]), iter([0, 99 * 5000])

    async def sleep(seconds):
        waits.append(seconds)
        if len(waits) == 3:
            raise asyncio.CancelledError

    # A collection takes a second for each 5,000 objects, of which 5,000 stay.
    monkeypatch.setattr(memory, "asyncio", Mock(sleep=sleep))
    monkeypatch.setattr(memory, "time", Mock(thread_time=clock.__next__))
    collector = Mock(collect=heaps.__next__, get_objects=lambda: range(5000), get_threshold=gc.get_threshold)
    monkeypatch.setattr(memory, "gc", collector)
    await asyncio.wait([asyncio.create_task(memory.collect_rarely())])
    assert waits[0] < waits[1] == waits[2]
