import shlex
import shutil
import subprocess
import sys

import pytest
from appliance.tui.episode_table import EpisodeTable

from appliance.records import RunState, Task
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.writer import Writer
from appliance.tui.app import WatchApp
from tests.conftest import missing
from tests.support.commands import ROOT, appliance, as_json, coin_recipe, until
from tests.support.stores import add_group

HOSTILE = "[/x][red]\x1b[2J\0\u202e"


async def screen_text(app, pilot):
    app.screen.read_store()
    await pilot.pause(0.1)
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def test_from_set_up_to_failure_outside_text_stays_text(tmp_path):
    store = Writer(RunFolder(tmp_path).store)
    store.begin_run({"model": f"Get {HOSTILE}"}, 4)
    store.setup_state("model", "running")
    store.setup_progress("model", HOSTILE, 50 << 20, 100 << 20)
    with Reader(RunFolder(tmp_path)) as reader:
        async with (app := WatchApp(reader)).run_test(size=(80, 24)) as pilot:
            text = await screen_text(app, pilot)
            assert "STARTING" in text and "50/100 MiB" in text and r"Get [/x][red]\x00\u202e" in text

            store.setup_state("model", "done")
            store.set(state=RunState.RUNNING)
            store.add_eval(0, [add_group(store, HOSTILE, kind="eval")], 2, 0)
            for step in (1, 2):
                store.add_step(step, [add_group(store, "task")], {}, 0, 0)
            store.begin_episode(store.begin_group("train", Task("live", ""), 0, 2), 0)
            text = await screen_text(app, pilot)
            assert all(part in text for part in ("step 2/4", "50.0% solved", "Reward by step", "1 running"))

            assert text.count("◆") == 2 and "live" in text

            table = app.screen.query_one(EpisodeTable)
            await pilot.press("down", "down", "down")
            chosen = table.get_row_at(table.cursor_row)[0]
            for _ in range(12):
                add_group(store, "later")
            await screen_text(app, pilot)
            assert table.get_row_at(table.cursor_row)[0] == chosen and table.cursor_row != 3

            store.end_run(RunState.FAILED, HOSTILE + "x" * 10_000_000, 1)
            text = await screen_text(app, pilot)
            assert "FAILED" in text and "\x1b" not in text


@pytest.mark.parametrize("leave", ["q", "closing the terminal"])
def test_in_a_real_terminal_up_attaches_and_leaving_only_detaches(state, bwrap, tiny_model, tmp_path, leave):
    def tmux(*words):
        return subprocess.run(["tmux", "-L", tmp_path.name + leave[0], *words], capture_output=True, text=True).stdout

    if not shutil.which("tmux"):
        missing("tmux is missing.")
    up = shlex.join(
        [sys.executable, "-m", "appliance", "up", str(coin_recipe(tmp_path, tiny_model)), "train.steps=9999"]
    )
    tmux("new-session", "-d", "-x", "100", "-y", "30", "-c", str(ROOT), f"{up}; sleep 600")
    try:
        until(lambda: "Reward by step" in tmux("capture-pane", "-p"), "the reward curve")
        if leave == "q":
            tmux("send-keys", "q")
            until(lambda: "The run goes on. `" in tmux("capture-pane", "-p"), "the TUI to close", 60)
        tmux("kill-server")
        step = as_json("status")["step"]
        until(lambda: as_json("status")["step"] > step + 1, "more steps")
    finally:
        tmux("kill-server")
        appliance("stop")
