import asyncio
import gc
import weakref

from appliance.utils import memory


class Cycle:
    def __init__(self):
        self.itself = self


async def test_old_garbage_waits_for_the_timer_and_not_for_a_count_of_objects(monkeypatch):
    monkeypatch.setattr(memory, "_COLLECTION_INTERVAL_SECONDS", 0.01)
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
