import asyncio
import os
import random
import shutil

import psutil
import pytest

from appliance.errors import InfraError, TaskError
from appliance.sandbox.images.layout import StoreLayout
from appliance.sandbox.images.store import ImageStore
from tests.sandbox.images.front import PULL, eventually, quiet
from tests.support.commands import ROOT
from tests.support.processes import alive, named
from tests.support.registry import ARCHITECTURE, digest_of, layer, manifest_of, push, push_index


def noise(seed, size=50_000):
    return layer({f"noise{seed}": random.Random(seed).randbytes(size)})


def pulling_process(reference):
    return asyncio.create_subprocess_exec(*PULL, reference, cwd=ROOT)


def leftovers(root):
    return [path for name in ("downloads", "work", "trash", "locks") for path in (root / name).iterdir()]


async def test_an_image_arrives_with_its_settings_and_then_needs_no_network(store, pushed, front, root):
    layers = [layer({"a": "a"}), layer({"b": "b"}, "zstd"), layer({"c": "c"}, None), layer({"a": "a"})]
    reference, reports = front.name(pushed(*layers, env={"A": "x=y"}, workdir="/testbed")), []
    image = await store.pull(reference, lambda *report: reports.append(report))
    assert {path.name: path.read_text() for path in image.rootfs.iterdir()} == {"a": "a", "b": "b", "c": "c"}
    assert (image.reference, image.environment["A"], image.workdir) == (reference, "x=y", "/testbed")
    assert reports[-1][1:] == (sum(map(len, layers[:3])),) * 2
    assert leftovers(root) == []
    front.requests.clear()
    assert await ImageStore().pull(reference, quiet) == image
    assert front.requests == []


@pytest.mark.parametrize("docker", [False, True])
async def test_this_machines_image_is_chosen_from_an_index(store, address, docker):
    name = f"index/{docker}".lower()
    platforms = {"linux/s390x": "other", f"linux/{ARCHITECTURE}/v9": "new", f"linux/{ARCHITECTURE}": "ours"}
    for tag in platforms.values():
        push(address, name, tag, [layer({tag: ""})], docker=docker)
    image = await store.pull(push_index(address, name, "all", platforms, docker), quiet)
    assert os.listdir(image.rootfs) == ["ours"]
    pinned = await store.pull(f"{address}/{name}@{manifest_of(address, name, 'ours')['digest']}", quiet)
    assert pinned.rootfs == image.rootfs
    with pytest.raises(TaskError, match="is for linux/s390x"):
        await store.pull(push_index(address, name, "foreign", {"linux/s390x": "other"}, docker), quiet)


@pytest.mark.parametrize(
    ("content", "config", "reason"),
    [
        ({"a": ""}, {"architecture": "s390x"}, "is for linux/s390x"),
        ({"a": ""}, {"rootfs": None}, "config has no valid rootfs"),
        ({"a": ""}, {"rootfs": {"diff_ids": [digest_of(b"other")]}}, "not the ones that its config lists"),
        (b"not a tar" * 100, {}, "not a readable tar"),
    ],
)
async def test_an_unusable_image_is_the_tasks_fault(store, pushed, root, content, config, reason):
    with pytest.raises(TaskError, match=reason):
        await store.pull(pushed(content, **config), quiet)
    assert leftovers(root) == list((root / "unpacked").iterdir()) == []


async def test_an_absent_image_is_the_tasks_fault(store, pushed):
    with pytest.raises(TaskError, match="is not in its registry"):
        await store.pull(pushed({}) + "-absent", quiet)


@pytest.mark.slow
async def test_coroutines_and_processes_fetch_and_store_a_shared_layer_once(store, pushed, front):
    base, released = noise(1), asyncio.Event()
    references = [front.name(pushed(base, {"own": str(number)})) for number in range(3)]

    async def late(request):
        await released.wait()
        return await front.forward(request)

    front.faults[digest_of(base)].append(late)
    processes = [await pulling_process(reference) for reference in (references[0], references[2])]
    pulls = asyncio.gather(*(store.pull(reference, quiet) for reference in references[:2] * 8))
    await eventually(lambda: len({request.path for request in front.asked_for("/manifests/")}) == 3)
    released.set()
    images = await pulls
    assert [await process.wait() for process in processes] == [0, 0]
    assert len(front.asked_for(digest_of(base))) == 1
    assert len({request.path for request in front.asked_for("/blobs/")}) == len(front.asked_for("/blobs/")) == 7
    assert len({(image.rootfs / "noise1").stat().st_ino for image in images}) == 1


async def test_layers_and_images_are_fetched_side_by_side(store, pushed, front):
    blobs, barrier = [noise(seed, 10) for seed in range(4)], asyncio.Barrier(4)

    async def when_all_have_asked(request):
        await barrier.wait()
        return await front.forward(request)

    for blob in blobs:
        front.faults[digest_of(blob)].append(when_all_have_asked)
    first, second = front.name(pushed(*blobs[:2])), front.name(pushed(*blobs[2:]))
    images = await asyncio.gather(*(store.pull(reference, quiet) for reference in [first] * 8 + [second]))
    assert sorted(os.listdir(images[-1].rootfs)) == ["noise2", "noise3"]
    assert [len(front.asked_for(digest_of(blob))) for blob in blobs] == [1] * 4


@pytest.mark.parametrize("ending", ["cancelled", "killed"])
async def test_an_interrupted_download_goes_on_where_it_was(store, pushed, front, root, ending):
    blob = noise(2)
    reference, partial = front.name(pushed(blob)), root / "downloads" / digest_of(blob)[7:]
    front.faults[digest_of(blob)].append(front.sending_only(20_000, lambda: False))
    first = (
        await pulling_process(reference) if ending == "killed" else asyncio.create_task(store.pull(reference, quiet))
    )
    await eventually(lambda: partial.exists() and partial.stat().st_size == 20_000)
    first.kill() if ending == "killed" else first.cancel()
    await asyncio.gather(first.wait() if ending == "killed" else first, return_exceptions=True)
    assert list((root / "unpacked").iterdir()) == []
    image = await store.pull(reference, quiet)
    assert (image.rootfs / "noise2").stat().st_size == 50_000
    assert [request.headers.get("Range") for request in front.asked_for(digest_of(blob))] == [None, "bytes=20000-"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancelled", "killed"])
async def test_an_interrupted_extraction_leaves_no_worker_and_is_done_again(store, pushed, root, ending):
    reference = pushed({f"{number}": "" for number in range(4000)})
    first = (
        await pulling_process(reference) if ending == "killed" else asyncio.create_task(store.pull(reference, quiet))
    )
    await eventually(lambda: list(root.glob("work/*")))
    workers = named(psutil.Process(), "appliance.sandbox.images.worker")
    first.kill() if ending == "killed" else first.cancel()
    await asyncio.gather(first.wait() if ending == "killed" else first, return_exceptions=True)
    assert len(os.listdir((await store.pull(reference, quiet)).rootfs)) == 4000
    assert leftovers(root) == []
    assert not any(map(alive, workers))


async def test_a_full_disk_is_refused_before_any_layer_is_fetched(store, pushed, front, monkeypatch):
    blob = noise(3)
    monkeypatch.setattr(StoreLayout, "free_bytes", lambda _: (512 << 20) + 2 * len(blob))
    with pytest.raises(InfraError, match=r"(?s)needs about 0\.2 MiB of disk.*images prune"):
        await store.pull(front.name(pushed(blob)), quiet)
    assert front.asked_for(digest_of(blob)) == []


async def test_what_was_deleted_by_hand_is_pulled_again(store, pushed, root):
    reference = pushed({"a": "a"})
    shutil.rmtree((await store.pull(reference, quiet)).rootfs)
    assert ((await store.pull(reference, quiet)).rootfs / "a").exists()
    shutil.rmtree(root)
    assert ((await store.pull(reference, quiet)).rootfs / "a").exists()


async def test_a_store_that_cannot_be_used_is_not_the_tasks_fault(store, pushed, root):
    root.write_text("")
    with pytest.raises(InfraError, match="Cannot use the image store"):
        await store.pull(pushed({}), quiet)
    root.unlink()
    root.mkdir()
    (root / "format").write_text("2\n")
    with pytest.raises(InfraError, match="has format '2'"):
        await store.pull(pushed({}), quiet)


@pytest.mark.slow
async def test_an_estimate_samples_manifests_and_counts_shared_layers_once(store, pushed, front):
    base, own = noise(4, 500_000), [noise(seed) for seed in range(10, 25)]
    references = [front.name(pushed(base, blob)) for blob in own]
    estimate = await store.estimate(references * 2)
    assert (estimate.images, estimate.sampled, len(front.requests)) == (15, 10, 10)
    assert estimate.download_bytes == pytest.approx(len(base) + sum(map(len, own)), rel=0.01)
    assert estimate.download_bytes < estimate.disk_bytes < estimate.free_bytes

    await store.pull(references[0], quiet)
    estimate = await store.estimate([*references[:2], references[0] + "-absent", "Not A Name"])
    assert (estimate.images, estimate.sampled, estimate.download_bytes) == (1, 1, len(own[1]))


async def test_a_pull_does_not_fetch_the_manifest_that_the_estimate_has(store, pushed, front):
    reference = front.name(pushed({}))
    await store.estimate([reference])
    await store.pull(reference, quiet)
    assert len(front.asked_for("/manifests/")) == 1
