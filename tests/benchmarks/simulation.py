"""A real supervisor around stand-ins, for the benchmarks of scheduling and scale.

The scheduler, the gateway, the store, the health rules and both wires are the product's. The engine and the trainer
only wait, in a process of their own, and a verdict is the toss of a coin. Run as a module, this file is that process.
"""

import asyncio
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import orjson
import psutil
from aiohttp import web

from appliance.grading.grader import Grader
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.records import Verdict
from appliance.sandbox.client import CommandResult
from appliance.sandbox.runtime import Runtime
from appliance.store.folder import run_folder
from appliance.store.reader import Reader
from appliance.supervisor.main import main as supervise
from appliance.trainers.base import TrainerLaunch
from appliance.trainers.embedded.backend import EmbeddedPlan
from appliance.trainers.protocol import SupervisorClient, exit_when_input_closes
from tests.support.commands import ROOT
from tests.support.engine import END
from tests.support.tasks import row, write_rows

QUIET = "tasks.admission_runs=0 eval.enabled=false health.pilot=false health.pause=false train.save_every=1000000"


class NoSandbox:
    """A sandbox in which every command succeeds and no file changes."""

    killed_from_outside = False
    current_command = ""
    pid = None
    tracked = None
    ignore_rules = None

    @property
    def channel(self):
        return self

    async def run(self, _command, timeout=None):
        return CommandResult(0, "", "")

    async def watch_signals(self):
        pass

    async def touched_paths(self):
        return [], []

    async def contents(self, _paths):
        return []


class NoSandboxes(Runtime):
    """A runtime whose sandboxes cost nothing."""

    @asynccontextmanager
    async def open(self, _task):
        yield NoSandbox()


NO_SANDBOXES = "sandbox.runtime=tests.benchmarks.simulation:NoSandboxes"


def tasks_in(folder, count, padding=0):
    """`padding` is the size of each statement, and of each list of tests."""
    folder.mkdir()
    tests = [f"tests/test_module.py::test_case_{number:06d}" for number in range(padding // 40)]
    rows = (
        row(
            folder,
            instance_id=f"t{n}",
            problem_statement=f"{n} {'x' * padding}",
            PASS_TO_PASS=[f"{each}{n}" for each in tests],
        )
        for n in range(count)
    )
    return f"tasks.source={write_rows(folder, rows)}"


@contextmanager
def state_folder():
    with tempfile.TemporaryDirectory() as name:
        os.environ["APPLIANCE_HOME"] = name
        yield Path(name)


def _supervise(folder, pace, change):
    async def toss(_grader, _task, _changes):
        return Verdict(float(random.random() < 0.5))

    def launch(_plan, run, model, sockets):
        command = [sys.executable, "-m", "tests.benchmarks.simulation", str(sockets), json.dumps(pace)]
        return TrainerLaunch(command, os.environ | {"PYTHONPATH": str(ROOT)}, {})

    Grader.grade, EmbeddedPlan.launch = toss, launch
    sys.stderr = folder.log("supervisor").open("a")
    change(folder)
    supervise(folder, os.open(folder.path / "lock", os.O_CREAT))


class Run:
    def __init__(self, name, settings, pace, change=lambda _folder: None):
        """`pace` has the arguments of `stand_in`. `change` is called in the supervisor, before it begins."""
        self.folder = run_folder(name)
        self.folder.create()
        self.folder.recipe.write_text(dump_recipe(load_recipe("starter", [*QUIET.split(), *settings])))
        self.process = multiprocessing.get_context("fork").Process(target=_supervise, args=(self.folder, pace, change))
        self.process.start()

    def memory(self):
        """Waits for the end. Returns the supervisor's resident bytes, with their times."""
        seen = []
        while self.process.is_alive():
            with suppress(psutil.Error):
                seen.append((time.time(), psutil.Process(self.process.pid).memory_info().rss))
            self.process.join(0.2)
        return seen

    @contextmanager
    def finished(self):
        self.process.join()
        with Reader(self.folder) as reader:
            if (run := reader.run()).state != "finished":
                raise SystemExit(
                    f"{run.name} {run.state}: {run.error}\n{self.folder.log('supervisor').read_text()[-3000:]}"
                )
            yield reader


async def stand_in(sockets, train_seconds=0.0, turn_seconds=0.0, tokens=8):
    rows = orjson.dumps([[-0.5, token, None] for token in [*range(1000, 999 + tokens), END]])
    meta = b'{"meta_info": {"finish_reason": {"type": "stop"}, "completion_tokens": %d, "output_token_logprobs": %s}}'

    async def generate(request):
        await request.read()
        await asyncio.sleep(random.uniform(0, 2 * turn_seconds))
        return web.Response(body=meta % (tokens, rows))

    application = web.Application(client_max_size=64 << 20)
    application.router.add_post("/generate", generate)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    await web.UnixSite(runner, f"{sockets}/engine.sock", backlog=4096).start()
    threading.Thread(target=follow_orders, args=(sockets, train_seconds), daemon=True).start()
    await asyncio.Event().wait()


def follow_orders(sockets, train_seconds):
    supervisor = SupervisorClient(f"{sockets}/supervisor.sock")
    supervisor.hello(f"unix:{sockets}/engine.sock", 0, "0", [])
    while (order := supervisor.poll()).kind != "stop":
        if order.kind == "train":
            time.sleep(train_seconds)
            supervisor.report_trained(order.step, {})
            while not supervisor.may_update(order.step):
                continue
            supervisor.report_updated(order.step, str(order.step))
        elif order.kind == "save":
            supervisor.report_saved(order.step, "")
    os._exit(0)


if __name__ == "__main__":
    exit_when_input_closes()
    asyncio.run(stand_in(sys.argv[1], **json.loads(sys.argv[2])))
