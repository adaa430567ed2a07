"""A real SWE-ReX server on loopback, behind a tunnel that gives bad answers."""

import asyncio
import sys
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from appliance.errors import SandboxError
from appliance.recipe.schema import SandboxConfig
from appliance.records import Task
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.remote import swerex_transport
from tests.support.machines import swerex_server
from tests.support.runtimes import open_folder

TOKEN = "made-up-token"


@pytest.fixture(scope="module")
def server():
    with open_folder() as home, swerex_server(home, TOKEN, APPLIANCE_WORKER_PYTHON=sys.executable) as (url, _):
        yield url


@asynccontextmanager
async def tunnel(server, faults):
    """Passes every request on. While `faults[route]` has entries, each takes the place of the server's answer."""
    seen = Counter()

    async def forward(request):
        route = request.match_info["route"]
        seen[route] += 1
        async with http.post(f"{server}/{route}", json=await request.json()) as response:
            answer = web.json_response(await response.json(), status=response.status)
        if not faults.get(route):
            return answer
        if (fault := faults[route].pop(0)) == "cut":
            request.transport.abort()
            return answer
        return web.Response(status=fault, text="<html>Try later</html>")

    app = web.Application(client_max_size=1 << 24)
    app.router.add_post("/{route}", forward)
    await (runner := web.AppRunner(app)).setup()
    async with aiohttp.ClientSession(headers={"X-API-Key": TOKEN}) as http:
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}", seen
        finally:
            await runner.cleanup()


async def test_bad_answers_cost_no_sandbox_and_repeat_no_command(server, state, bwrap, monkeypatch):
    monkeypatch.setenv("APPLIANCE_SWEREX_TOKEN", TOKEN)
    faults = {}
    async with (
        tunnel(server, faults) as (url, _),
        temporary_runtime(SandboxConfig(swerex=[url]), print) as runtime,
        runtime.open(Task("t", "")) as sandbox,
    ):
        for count, fault in enumerate([502, 500, 404, 200, "cut"], 1):
            faults.update(write_file=[fault], read_file=[fault])
            assert (await sandbox.run("echo once >>/tmp/log; cat /tmp/log")).output == "once\n" * count
            assert not faults["read_file"]


async def test_a_command_that_may_have_run_is_not_sent_again(server, tmp_path):
    async with tunnel(server, {"execute": [504, "cut"]}) as (url, _), aiohttp.ClientSession() as http:
        for _ in range(2):
            with pytest.raises(SandboxError):
                await swerex_transport._ServerClient(http, url)._execute("sh", "-c", f"echo once >>{tmp_path}/log")
    assert (tmp_path / "log").read_text() == "once\n" * 2


async def test_the_tries_end(server, tmp_path, monkeypatch):
    monkeypatch.setattr(swerex_transport, "_TRIES", 3)
    async with tunnel(server, {"write_file": [503] * 9}) as (url, seen), aiohttp.ClientSession() as http:
        client = swerex_transport._ServerClient(http, url)
        with pytest.raises(SandboxError, match="503"):
            await asyncio.wait_for(client._post("write_file", path=str(tmp_path / "a"), content=""), 30)
        with pytest.raises(SandboxError, match="511"):
            await swerex_transport._ServerClient(http, url)._post("read_file", path=str(tmp_path / "absent"))
    assert seen == {"read_file": 1, "write_file": 3}
