import asyncio
import os
import random
import time

import pytest

from appliance.sandbox.images.prune import list_images, prune
from tests.sandbox.images.front import eventually, quiet
from tests.support.commands import appliance, as_json
from tests.support.registry import digest_of, layer

pytestmark = pytest.mark.slow

MIB = 1 << 20
BASE = layer({"base": random.Random(0).randbytes(MIB)})


@pytest.fixture
def two(pushed):
    """Two images that share a layer, pulled by a process that has ended."""
    references = sorted(pushed(BASE, {"own": name}) for name in "ab")
    done = appliance("images", "pull", *references)
    assert done.stderr.startswith("2 to pull: about 1.0 MiB to download")
    assert sorted(done.stdout.splitlines()) == [f"Ready: {reference}" for reference in references]
    return references


async def stored():
    return [image.reference for image in (await list_images(quiet)).images]


def test_an_empty_store_is_listed_and_pruned_without_being_made(root):
    assert as_json("images", "list") == {"images": [], "total_bytes": 0}
    assert appliance("images", "prune", "--all").stdout == "Freed 0.0 MiB.\n"
    assert not root.exists()


async def test_the_list_counts_a_shared_layer_once_and_derived_files_too(two, store):
    image = await store.pull(two[0], quiet)
    (image.folder / "image.sif").write_bytes(random.Random(1).randbytes(2 * MIB))
    listing = as_json("images", "list")
    rows = [(each["reference"], round(each["size_bytes"] / MIB), each["in_use"]) for each in listing["images"]]
    assert rows == [(two[0], 3, True), (two[1], 1, False)]
    assert round(listing["total_bytes"] / MIB) == 3
    assert "Total: 3.0 MiB" in appliance("images", "list").stdout


async def test_a_shared_layer_goes_with_its_last_image(two, root):
    assert appliance("images", "prune", "--all", "--dry-run").stdout.endswith("Would free 1.0 MiB.\n")
    assert (await prune(quiet)).freed_bytes == 0
    assert await stored() == two
    assert appliance("images", "prune", two[0]).stdout == f"Removed {two[0]}\nFreed 0.0 MiB.\n"
    assert (await prune(quiet, [two[1]])).freed_bytes > MIB
    assert [path.name for path in root.rglob("*") if not path.is_dir()] == ["format"]


async def test_an_image_that_a_live_process_has_pulled_is_kept(two, store):
    image = await store.pull(two[0], quiet)
    assert f"Kept {two[0]}" in appliance("images", "prune", "--all").stdout
    assert await stored() == two[:1]
    assert (image.rootfs / "base").stat().st_nlink == 2


async def test_days_are_counted_from_the_last_use(two, root):
    for name in (root / "names").iterdir():
        os.utime(name, (time.time() - 10 * 86_400,) * 2)
    appliance("images", "pull", two[0])
    assert (await prune(quiet, unused_days=11)).removed == []
    assert appliance("images", "prune", "--unused-days", "9").stdout.startswith(f"Removed {two[1]}\nFreed")


async def test_pruning_takes_leftovers_and_spares_a_pull_under_way(store, pushed, front, root):
    last, pruned = layer({"last": "last"}), asyncio.Event()

    async def late(request):
        await pruned.wait()
        return await front.forward(request)

    front.faults[digest_of(last)].append(late)
    pull = asyncio.create_task(store.pull(front.name(pushed(BASE, last)), quiet))
    await eventually(lambda: list(root.glob("layers/*")))
    left = [root / folder / ("0" * 64) for folder in ("downloads", "work", "names", "locks", "users")]
    for path in left:
        path.write_text("left")
    await prune(quiet, unused_days=0)
    pruned.set()
    assert not any(path.exists() for path in left)
    assert sorted(os.listdir((await pull).rootfs)) == ["base", "last"]


def test_mistakes_exit_2_and_one_absent_image_does_not_stop_another(pushed):
    reference = pushed({})
    done = appliance("images", "pull", f"{reference}x", reference, check=False)
    assert (done.returncode, done.stdout) == (2, f"Ready: {reference}\n")
    assert "is not in its registry" in done.stderr
    done = appliance("images", "prune", f"{reference}x", check=False)
    assert done.returncode == 2
    assert f"Did you mean {reference!r}?" in done.stderr
    assert appliance("images", "prune", "--all", reference, check=False).returncode == 2
