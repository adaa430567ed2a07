"""Running the real command, and quick real runs of a tiny model."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.tasks import diff, row, write_rows

ROOT = Path(__file__).resolve().parents[2]

# A random model fixes nothing, so this agent lets its one token decide. Training can teach it which to say.
COIN_AGENT = """
from appliance.agents import Message

class Coin:
    async def run(self, attempt):
        reply = await attempt.chat.reply(Message("user", "[bold]Heads\\x1b[31m or tails?"))
        if len(reply) % 2:
            await attempt.sandbox.write_text("won", "yes\\n")
"""


def appliance(*words, check=True, timeout=600, **options):
    command = [sys.executable, "-P", "-m", "appliance", *map(str, words)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, **options)
    assert "Traceback" not in done.stderr or not check, done.stderr
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def as_json(*words):
    return json.loads(appliance(*words, "--json").stdout)


def until(condition, what, seconds=300):
    """A condition that starts a program is asked seldom, or it would take a core from what it waits for."""
    deadline = (asked := time.monotonic()) + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        cost = time.monotonic() - asked
        time.sleep(min(3 * cost, 4) if cost > 0.3 else 0.05)
        asked = time.monotonic()
    return found


def coin_recipe(folder, model, tasks=12):
    columns = {"patch": diff("", "yes\n", "won"), "test_patch": ""}
    columns |= {"test_command": "test -e won && echo PASSED won", "PASS_TO_PASS": []}
    splits = ["train"] * tasks + ["test"] * 2
    rows = [row(folder, instance_id=f"t{n}", split=s, FAIL_TO_PASS=["won"], **columns) for n, s in enumerate(splits)]
    write_rows(folder, rows)
    (folder / "coin.py").write_text(COIN_AGENT)
    (folder / "coin.toml").write_text(
        f'model = {{name = "{model}", context = 128}}\ntasks.source = "tasks.jsonl"\n'
        "eval = {samples = 2, every = 0}\n"
        'agent = {name = "coin.py:Coin", max_turn_tokens = 1}\n'
        "health = {pilot = false, pause = false}\n"
        "train = {steps = 3, groups = 2, group_size = 4, lr = 1e-2, save_every = 1}\n"
    )
    return folder / "coin.toml"


def two_sided_recipe(folder, model):
    """Two tasks that read alike and want different files, so a model that has learnt both solves half of each."""

    def task(name, side, split, problem):
        columns = {"patch": diff("", f"{side}\n", "side"), "test_patch": "", "PASS_TO_PASS": []}
        columns |= {"test_command": f"grep -qE '{name}' side && echo PASSED side", "FAIL_TO_PASS": ["side"]}
        return row(folder, instance_id=name.replace("|", "-"), split=split, problem_statement=problem, **columns)

    rows = [task(side, side, "train", "Choose a side.") for side in ("heads", "tails")]
    write_rows(folder, [*rows, task("heads|tails", "heads or tails", "test", "Choose any side.")])
    (folder / "sides.toml").write_text(
        f'extends = "starter-tools"\nmodel.name = "{model}"\ntasks.source = "tasks.jsonl"\neval.samples = 8\n'
        "agent = {max_turns = 3, max_turn_tokens = 64}\n"
        "warm_start = {demonstrations = 2, epochs = 200, lr = 2e-2, batch_size = 2, lora_rank = 0}\n"
        "train = {steps = 2, groups = 4, group_size = 8, lr = 1e-5, updates_per_step = 1, lora_layers = 0}\n"
    )
    return folder / "sides.toml"
