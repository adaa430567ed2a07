import asyncio
import os
from contextlib import asynccontextmanager

import pytest

from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.records import RunState
from appliance.report import reporters
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.rewind import rewind
from appliance.store.writer import Writer
from appliance.utils import retry
from appliance.utils.paths import PACKAGE
from tests.report.wandb_server import KEY, Server
from tests.support.stores import add_group


class Run:
    """A real store, filled by hand."""

    def __init__(self, path):
        self.folder = RunFolder(path)
        self.folder.create()
        self.store = Writer(self.folder.store)

    @asynccontextmanager
    async def started(self, *settings, state=RunState.FINISHED):
        recipe = load_recipe("starter", settings)
        self.folder.recipe.write_text(dump_recipe(recipe))
        self.store.begin_run({}, 10)
        async with reporters.run_reporters(recipe, self.folder, self.store):
            yield
            self.store.end_run(state)

    def train(self, step, loss, text="text"):
        self.store.add_step(step, [add_group(self.store, "task", text=text)], {"loss": loss}, 1.0, 4.0)

    def evaluate(self, step):
        self.store.add_eval(step, [add_group(self.store, "held out", kind="eval")], 2, 1.0)

    def rewind(self, step):
        rewind(self.store, step, {})

    def told(self, words=""):
        with Reader(self.folder) as reader:
            return [each.message for each in reader.alerts() if each.rule == "report" and words in each.message]

    async def until(self, condition):
        try:
            async with asyncio.timeout(120):
                while not condition():
                    assert not self.told("goes on without"), self.folder.log("report").read_text()[-2000:]
                    await asyncio.sleep(0.05)
        except TimeoutError:
            pytest.fail(f"{self.told()}\n{self.folder.log('report').read_text()}")


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Whatever the client asks of another host comes here too, as to a proxy, and is refused."""
    with Server() as server:
        for name in list(os.environ):
            if name.startswith("WANDB_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        (tmp_path / "home").mkdir()
        variables = {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url, "NO_PROXY": "127.0.0.1"}
        variables |= {"HOME": tmp_path / "home", "PYTHONPATH": PACKAGE.parent, "WANDB_BASE_URL": server.url}
        variables |= {"WANDB_ERROR_REPORTING": "false", "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": 1}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        yield server
        assert not server.strays


@pytest.fixture
def key(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)


@pytest.fixture
def run(tmp_path, server, monkeypatch):
    monkeypatch.setattr(reporters, "_FLUSH_SECONDS", 120)
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.05)
    run = Run(tmp_path / "my runs/first")
    yield run
    run.store.close()
