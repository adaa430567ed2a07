"""The CPU that one episode costs around its commands, beside the same steps through Apptainer instances.

    bash launch.sh benchmark episode_cpu [--commands 1 20]

An episode starts a sandbox of a small image, runs some commands of which the last edits a file, and captures the
patch. A fresh sandbox applies it, adds the tests and runs them, and the result is stored. Every patch differs, so no
verdict is reused. The commands and the tests are shell built-ins, so nothing has to be taken off for them. The CPU is
the whole machine's, since an instance is no child of ours: run this on an idle one.
"""

import argparse
import asyncio
import os
import subprocess
import time
from dataclasses import replace
from functools import partial
from statistics import fmean

import psutil

from appliance.gateway.clients.sglang import SGLangClient
from appliance.grading.grader import Grader
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import SandboxConfig
from appliance.records import Ending, Episode, Verdict
from appliance.sandbox.create import temporary_runtime
from appliance.store.writer import Writer
from tests.support.episodes import episode_runner
from tests.support.images import push_task
from tests.support.registry import running_registry
from tests.support.runtimes import open_folder, python_layer, shell_layer
from tests.support.tasks import diff

OURS, THEIRS = 30, 2
ROUNDS = 3
TEST = "test -s notes.txt && echo PASSED notes"
CAPTURE = "git add -N notes.txt && git diff --binary notes.txt"


def busy():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def commands_of(count):
    return [*["echo looking"] * (count - 1), f"echo {time.monotonic_ns()} >notes.txt"]


class Editing:
    def __init__(self, count):
        self.count = count

    async def run(self, attempt):
        for command in commands_of(self.count):
            await attempt.sandbox.run(command)


async def ours(task, store, count):
    async with temporary_runtime(SandboxConfig(), lambda *_: None) as runtime:
        # The agent never asks the model.
        engine = SGLangClient("unix:/nonexistent")
        player = episode_runner(load_recipe("starter"), partial(Editing, count), Grader(runtime), engine, None, store)
        group = store.begin_group("train", task, 0, 0)
        for number in range(OURS + 1):
            if number == 1:
                began = busy()
            await player.run(group, number, 1.0)
        await engine.close()
        assert {episode.reward for episode in group.episodes} == {1}, group.episodes[0]
        return (busy() - began) / OURS


def apptainer(*words, stdin=b""):
    return subprocess.run(["apptainer", *words], input=stdin, check=True, capture_output=True, cwd="/").stdout


def in_an_instance(image, workdir, commands):
    """Each command comes with its input. Returns the output of the last."""
    name = f"benchmark{os.getpid()}"
    apptainer(
        "instance", "start", "--containall", "--no-privs", "--writable-tmpfs", "--net", "--network", "none", image, name
    )
    try:
        run = ["exec", "--no-privs", "--pwd", workdir, f"instance://{name}", "bash", "-c"]
        return [apptainer(*run, command, stdin=stdin) for command, stdin in commands][-1]
    finally:
        apptainer("instance", "stop", "--force", name)


async def theirs(task, store, count):
    async with temporary_runtime(SandboxConfig(runtime="apptainer"), lambda *_: None) as runtime:
        root = await runtime.fetch(task.image)
    group, run = (
        store.begin_group("train", task, 0, 0),
        partial(in_an_instance, root.handle, task.workdir or root.workdir),
    )
    for number in range(THEIRS + 1):
        if number == 1:
            began = busy()
        episode = Episode(store.begin_episode(group, number), ending=Ending.FINISHED, reward=1.0)
        patch = run([(each, b"") for each in [*commands_of(count), CAPTURE]])
        output = run([("git apply", patch + task.test_patch.encode()), (TEST, b"")])
        assert b"PASSED" in output
        store.end_episode(episode, Verdict(1.0, patch=patch.decode(), output=output.decode()))
    return (busy() - began) / THEIRS


def main(commands):
    with open_folder() as folder, running_registry() as registry:
        os.environ["APPLIANCE_HOME"] = str(folder)
        task, _ = push_task(folder / "task", registry, [shell_layer(folder / "shell"), python_layer(folder / "python")])
        patches = {"patch": diff("", "1\n", "notes.txt"), "test_patch": diff("", "x\n", "tests/hidden.txt")}
        task = replace(task, **patches, test_command=TEST, fail_to_pass=("notes",), pass_to_pass=())
        store = Writer(folder / "run.sqlite")
        for count in commands:
            rounds = [[asyncio.run(each(task, store, count)) for each in (ours, theirs)] for _ in range(ROUNDS)]
            mine, peer = map(fmean, zip(*rounds, strict=True))
            print(
                f"{count:3d} commands: {1000 * mine:.0f} ms against {1000 * peer:.0f} ms, {peer / mine:.1f} times less"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commands", type=int, nargs="+", default=[1, 20])
    main(**vars(parser.parse_args()))
