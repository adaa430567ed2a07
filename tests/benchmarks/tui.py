"""`bash launch.sh benchmark tui`: the real command in a pseudo-terminal, on a synthetic store of a long live run.

A key's time runs from writing it until the screen holds the text that shows its effect. The peer is Textual's own
DataTable with a row for each step.
"""

import fcntl
import os
import random
import re
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from array import array
from pathlib import Path

import psutil

from appliance.records import Ending, Episode, Message, RunState, Task, Turn, Verdict
from appliance.store.folder import RunFolder
from appliance.store.heartbeat import EpisodeStatus, Heartbeat
from appliance.store.writer import Writer

STEPS, GROUPS, SIZE, TASKS, LIVE = 1000, 10, 10, 2000, 64
LEFT, RIGHT, DOWN, ENTER, ESC = "\x1b[D", "\x1b[C", "\x1b[B", "\r", "\x1b[27u"
# Each key, with text that only its effect draws.
KEYS = [
    *((LEFT, "Step 1000"), (LEFT, "Step 999"), ("H", "Step 989"), (ENTER, "tests failed"), (LEFT, "Step 988")),
    *(
        (ENTER, "Worst:"),
        (ENTER, "Fix the bug"),
        ("d", "+new"),
        ("e", "fail_to_pass"),
        ("x", "logprob"),
        ("]", "logprob"),
    ),
    *((ESC, "Worst:"), ("1", "Health"), ("w", "+new"), ("2", "change"), ("G", "1000/1000"), ("g", "1/1000")),
    *(("3", "Running: 64"), (DOWN, "2/64"), ("4", "last group"), ("G", "2000/2000"), ("/", "enter accepts")),
    *(("7", "/7 ·"), (ESC, "last group"), ("5", "This machine"), ("6", "[supervisor]"), ("!", "errors only")),
    *(("/", "enter accepts"), ("z", "not found"), (ESC, "other log"), ("7", "reward: "), (DOWN, "clip_fraction: ")),
    *((LEFT, "at step 999"), ("8", "Versions"), ("?", "Everywhere"), ("a", "There are none"), ("r", "choose")),
    *(("0", "Log"), ("T", "Log"), ("\x10", "Go to"), (ESC, "Log"), ("1", "Health"), ("f", "Under way")),
]
PEER = """
from textual.app import App
from textual.widgets import DataTable
class Peer(App):
    def compose(self):
        yield DataTable()
    def on_mount(self):
        self.query_one(DataTable).add_columns(*"abcdefgh")
        self.query_one(DataTable).add_rows([f"cell {row}"] * 8 for row in range(1000))
Peer().run()
"""


def fill(folder):
    store, chance = Writer(folder.store), random.Random(0)
    store.db.execute("PRAGMA synchronous = OFF")
    store.begin_run({}, 2 * STEPS)
    tokens = (array("i", range(200)), 0.0, array("i", range(50)), array("f", [-1] * 50), array("i", [0] * 50))
    turn = Turn(0, 0, [Message("user", "Fix the bug.\n" * 40)], *tokens, "I will.\n" * 10, "stop")
    for step in range(1, STEPS + 1):
        groups = [
            store.begin_group("train", Task(f"task-{(step * GROUPS + n) % TASKS}", ""), 0, 0) for n in range(GROUPS)
        ]
        for group in groups:
            for rollout in range(SIZE):
                reward = float(chance.random() < 0.2 + step / 2000)
                episode = Episode(store.begin_episode(group, rollout), [turn], Ending.FINISHED, reward=reward)
                store.add_turn(episode, turn)
                store.end_episode(episode, Verdict(reward, (), {"fail_to_pass": reward}, patch="-old\n+new\n" * 20))
                group.episodes.append(episode)
        names = "loss grad_norm entropy kl logprob_gap clip_fraction staleness lr turns segments trained_tokens"
        store.add_step(step, groups, {name: chance.random() for name in names.split()}, time.time() - 100, time.time())
    live = [store.begin_episode(store.begin_group("train", Task(f"live-{n}", ""), 0, 0), 0) for n in range(LIVE)]
    store.set(state=RunState.RUNNING, activity="Playing episodes")
    folder.log("supervisor").write_text(f"2026-01-01 00:00:00 INFO {'word ' * 20}\n" * 200_000)
    return store, live


class Terminal:
    def __init__(self, command, beat):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 48, 160, 0, 0))
        environment = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        self.began, self._beat, self._beaten = time.perf_counter(), beat, 0.0
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=environment)

    def read(self, seconds, until=None):
        seen, deadline = b"", time.perf_counter() + seconds
        while (now := time.perf_counter()) < deadline:
            if not until and now - self._beaten >= 1:
                self._beaten = now
                self._beat()
            if select.select([self.master], [], [], 0.05)[0]:
                seen += os.read(self.master, 1 << 20)
                if until and until.encode() in re.sub(rb"\x1b\[[0-9;?]*[a-zA-Z]", b"", seen):
                    return time.perf_counter()
        assert not until, f"{until!r} never came."
        return now

    def answer(self, key, text):
        self.read(0.6)
        began = time.perf_counter()
        os.write(self.master, key.encode())
        return self.read(20, text) - began

    def idle(self, seconds=15):
        self.read(2)
        before = sum((process := psutil.Process(self.process.pid)).cpu_times()[:2])
        self.read(seconds)
        return (sum(process.cpu_times()[:2]) - before) / seconds

    def peak_mib(self):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["APPLIANCE_HOME"] = home
        (folder := RunFolder(Path(home, "runs/long"))).create()
        store, live = fill(folder)
        # Three processes stand for each sandbox. They end when their input closes.
        shells = [subprocess.Popen(["sh", "-c", "cat | cat"], stdin=subprocess.PIPE) for _ in live]

        def beat():
            doing = {
                episode: EpisodeStatus(shell.pid, "pytest", False) for episode, shell in zip(live, shells, strict=True)
            }
            store.set(pulse=Heartbeat(time.time(), episodes=doing).to_json())

        ours = Terminal([sys.executable, "-m", "appliance", "watch", "long"], beat)
        try:
            print(f"First paint: {ours.read(60, 'with signal') - ours.began:.2f} s")
            times = sorted((ours.answer(key, text), key, text) for key, text in KEYS)
            print(f"{len(times)} keys: median {1000 * times[len(times) // 2][0]:.0f} ms; the slowest:")
            print("".join(f"  {1000 * took:.0f} ms  {key!r} -> {text}\n" for took, key, text in times[-6:]), end="")
            print(f"Idle on the overview: {ours.idle():.1%} of a core")
            ours.answer("3", "Running: 64")
            print(f"Idle on Live: {ours.idle():.1%} of a core\nPeak memory: {ours.peak_mib():.0f} MiB")
        finally:
            ours.process.kill()
        peer = Terminal([sys.executable, "-c", PEER], lambda: None)
        try:
            paint, key = peer.read(60, "cell 1") - peer.began, peer.answer("\x1b[1;5F", "cell 999")
            print(f"DataTable alone: first paint {paint:.2f} s, end key {1000 * key:.0f} ms, {peer.peak_mib():.0f} MiB")
        finally:
            peer.process.kill()


if __name__ == "__main__":
    main()
