"""Real SWE-ReX servers on loopback, with real workers and sandboxes behind them."""

import asyncio
import sys
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest

from appliance.errors import SandboxError, TaskError, UserError
from appliance.grading.grader import Grader
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.remote import swerex_transport
from tests.support.commands import appliance, as_json, coin_recipe, until
from tests.support.engine import END, answer, scripted_engine
from tests.support.machines import kill_all_of, swerex_server
from tests.support.programs import own_agent, play
from tests.support.runtimes import open_folder
from tests.support.tasks import changes_in, make_task

TOKEN = "made-up-token"
READY = {"APPLIANCE_WORKER_PYTHON": sys.executable}


@pytest.fixture(autouse=True)
def token(state, bwrap, monkeypatch):
    monkeypatch.setenv("APPLIANCE_SWEREX_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def server():
    with open_folder() as home, swerex_server(home, TOKEN, **READY) as (url, _):
        yield url, home


@pytest.fixture
async def remote(server):
    async with temporary_runtime(SandboxConfig(swerex=[server[0]]), print) as runtime:
        yield runtime


async def test_a_repository_is_graded_there_and_its_sandbox_is_sealed(remote, server, tmp_path):
    task = make_task(tmp_path)
    (task.repo_path / ".gitignore").write_text("*.log\n")
    async with remote.open(task) as sandbox:
        await sandbox.write_text("large.log", text := "é\0" * 2_000_000)
        assert await sandbox.read_text("large.log") == text
        slow = asyncio.create_task(sandbox.run("sleep 600"))
        await asyncio.sleep(0.2)
        slow.cancel()
        done = await sandbox.run("sed -i 's|/ 2|/ len(numbers)|' maths.py; env; tail -n +3 /proc/net/dev")
        assert TOKEN not in done.output and done.output.splitlines()[-1].split()[0] == "lo:"
        changes = await changes_in(sandbox)
    assert [each.path for each in changes] == ["maths.py"]
    assert [(await Grader(remote).grade(task, each)).reward for each in (changes, [])] == [1, 0]
    assert [path.name for path in server[1].glob("cache/parcels/*/files/*.py")] == ["maths.py"]


async def test_an_image_is_pulled_there_and_not_here(remote, server, image_task, state):
    assert (await Grader(remote).reference(image_task)).verdict.reward == 1
    assert any((server[1] / "images").iterdir()) and not (state / "images").exists()
    with pytest.raises(TaskError, match="On http"):
        await Grader(remote).reference(Task("t", "", image=f"{image_task.image}-missing"))


async def test_an_agent_program_reaches_the_gateway(remote, template, tmp_path):
    async with scripted_engine(lambda _: answer([50, END])) as (engine, seen):
        group, _ = await play(remote, template, engine, make_task(tmp_path), tmp_path, *own_agent(tmp_path, "ask"))
    assert (group.episodes[0].ending, group.episodes[0].reward, len(seen)) == ("finished", 0, 1)


async def test_a_lost_server_costs_only_its_sandboxes(server, tmp_path):
    news, task = [], Task("t", "")
    with open_folder() as home, swerex_server(home, TOKEN, **READY) as (url, doomed):
        async with temporary_runtime(SandboxConfig(swerex=[server[0], url]), news.append) as runtime:
            async with runtime.open(task) as one, runtime.open(make_task(tmp_path)) as other:
                kill_all_of(doomed)
                results = await asyncio.gather(one.run("echo 1"), other.run("echo 1"), return_exceptions=True)
            assert sorted(isinstance(each, SandboxError) for each in results) == [False, True]
            async with runtime.open(task) as one, runtime.open(task) as other:
                assert [(await each.run("echo 1")).output for each in (one, other)] == ["1\n"] * 2
    assert any(each.startswith(f"{url} was lost") for each in news)


@pytest.mark.parametrize(("given", "kind"), [("wrong", SandboxError), ("", UserError)])
async def test_a_wrong_token_is_named(server, monkeypatch, given, kind):
    monkeypatch.setenv("APPLIANCE_SWEREX_TOKEN", given)
    with pytest.raises(kind, match="APPLIANCE_SWEREX_TOKEN"):
        async with temporary_runtime(SandboxConfig(swerex=[server[0]]), print):
            pass


async def test_a_worker_ends_although_its_transport_is_cancelled_while_stopping_it(server):
    class CancelledAtTheEnd(swerex_transport._ServerClient):
        async def _write(self, name, content):
            if name == "stop":
                relaying.cancel()
                await asyncio.sleep(0)
            await super()._write(name, content)

    (closed := asyncio.StreamReader()).feed_eof()
    async with aiohttp.ClientSession(headers={"X-API-Key": TOKEN}) as http:
        client = CancelledAtTheEnd(http, server[0])
        relaying = asyncio.create_task(client.relay(closed, None))
        await asyncio.wait([relaying])
    assert relaying.cancelled()
    until(lambda: not Path(client._folder).exists(), "the worker to end", 30)


def test_a_bare_machine_sets_itself_up_and_a_run_trains_through_it(tiny_model, tmp_path, state):
    with ExitStack() as stack:
        home = stack.enter_context(open_folder())
        (temporary := home / "tmp").mkdir()
        url, _ = stack.enter_context(swerex_server(home, TOKEN, TMPDIR=str(temporary)))
        words = [f"sandbox.swerex={url}", "train.steps=1", "eval.enabled=false", "--no-tui"]
        appliance("up", coin_recipe(tmp_path, tiny_model), *words)
        assert as_json("status")["state"] == "finished" and list(home.glob("envs/station-*/ready"))
        until(lambda: not list(temporary.iterdir()) and not list(home.glob("scratch/*/")), "the worker to end", 90)
    assert not any(TOKEN.encode() in path.read_bytes() for path in (state / "runs").rglob("*") if path.is_file())
