"""Read back with TensorBoard's own reader. These also test how the supervisor keeps a reporter running."""

import math
import re
import subprocess
from contextlib import suppress

import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from appliance.report import reporters as reporting
from appliance.report.process import reporter_command

pytestmark = pytest.mark.slow

ON = "report.tensorboard=true"


def viewer(run):
    return EventAccumulator(str(run.folder.path / "tensorboard"), tensor_size_guidance={"scalars": 0, "text": 0})


def series(view, tag):
    if tag not in view.Reload().Tags()["tensors"]:
        return []
    return [(each.step, make_ndarray(each.tensor_proto).item()) for each in view.Tensors(tag)]


def reporters(run):
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] if str(run.folder.path) in child.cmdline() else []
    return found


async def test_the_files_hold_the_true_history_through_rewinds_kills_and_resumes(run):
    def losses():
        return series(viewer(run), "trainer/loss")

    async with run.started(ON):
        await run.until(run.told)
        run.evaluate(0)
        run.train(1, 0.5, "```\n# <b>bold</b> ![x](http://example.invalid/x.png)\r*a*\n\n[link](x)")
        run.store.alert("one", "First.")
        run.store.alert("two", "Second.")
        run.train(2, 0.25)
        run.train(3, 3)
        run.evaluate(3)
        running = viewer(run)
        await run.until(lambda: len(series(running, "trainer/loss")) == 3)
        run.rewind(1)
        run.train(2, 0.125)
        await run.until(lambda: losses() == [(1, 0.5), (2, 0.125)])
        assert series(running, "trainer/loss") == losses()
        reporters(run)[0].kill()
        run.train(3, 4)
    async with run.started(ON, "train.steps=7"):
        run.train(4, math.inf)
    view = viewer(run)
    assert losses() == [(1, 0.5), (2, 0.125), (3, 4), (4, math.inf)]
    assert series(view, "eval/rate") == [(0, 0.5)]
    assert series(view, "alerts")[-1] == (1, b"    one: First.\n    \n    two: Second.")
    assert b"steps = 7" in series(view, "recipe")[0][1]
    ((_, sample),) = series(view, "samples/train_best")
    page = markdown_to_safe_html(sample)
    assert "&lt;b&gt;bold" in page and re.findall(r"<(\w+)", page) == ["pre", "code"]
    (advice,) = run.told()
    assert "--logdir" in advice


async def test_a_reporter_that_keeps_dying_is_given_up(run, monkeypatch):
    monkeypatch.setattr(reporting, "_RESTARTS", 2)
    killed = set()

    def kill():
        for each in set(reporters(run)) - killed:
            each.kill()
            killed.add(each)
        return run.told("died 3 times")

    async with run.started(ON):
        await run.until(kill)
    assert len(killed) == 3 and not reporters(run)


async def test_a_folder_that_cannot_be_written_is_an_outage(run):
    blocker = run.folder.path / "tensorboard"
    blocker.touch()
    async with run.started(ON):
        run.train(1, 0.5)
        await run.until(lambda: run.told("TensorBoard is behind"))
        blocker.unlink()
    assert series(viewer(run), "trainer/loss") == [(1, 0.5)]


async def test_a_frozen_reporter_does_not_hold_the_end(run, monkeypatch):
    monkeypatch.setattr(reporting, "_FLUSH_SECONDS", 0.2)
    async with run.started(ON):
        await run.until(lambda: reporters(run))
        reporters(run)[0].suspend()
    assert run.told("TensorBoard may lack part") and not reporters(run)


async def test_a_reporter_whose_supervisor_is_gone_catches_up_and_ends(run):
    async with run.started():
        run.train(1, 0.5)
    assert not run.told() and not run.folder.log("report").exists()
    argv = reporter_command("tensorboard", run.folder, 60)
    subprocess.run(argv, stdin=subprocess.DEVNULL, check=True, timeout=120)
    assert series(viewer(run), "train/reward") == [(1, 0.5)]
