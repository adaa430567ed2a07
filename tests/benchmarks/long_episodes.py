"""The supervisor's memory and the delay of its event loop, with 512 episodes of 64,000 tokens at once.

    bash launch.sh benchmark long_episodes [--turns 64] [--turn-seconds 4]

Each episode holds a real sandbox. Its agent, in a process of clients, sends the whole history to the gateway at each
turn, as agent programs do. All 512 make up one batch, which goes to the trainer. The engine and the trainer are
stand-ins. The delay is how late a timer of 10 ms fires; a stall counts once for every 10 ms that it lasts.
"""

import argparse
import asyncio
import multiprocessing
import time
from array import array
from functools import partial

import aiohttp
import orjson
from aiohttp import web
from tokenizers import Tokenizer

from appliance.agents.driver import AgentOutcome
from appliance.agents.programs.agent import ProgramAgent
from appliance.recipe.loading import load_recipe
from appliance.records import Ending
from appliance.supervisor.train_loop import TrainLoop
from appliance.trainers.model.download import model_folder
from tests.benchmarks.simulation import Run, state_folder, tasks_in
from tests.support.commands import ROOT

EPISODES, TOKENS, SAMPLED, TICK = 512, 64_000, 200, 0.01


def clients(path, outputs):
    begun, all_there = [], asyncio.Event()

    async def play(request):
        socket, key = await request.json()
        begun.append(key)
        if len(begun) == EPISODES:
            all_there.set()
        await all_there.wait()
        history = b""
        async with aiohttp.ClientSession("http://gateway", connector=aiohttp.UnixConnector(socket)) as http:
            for output in outputs:
                history += orjson.dumps({"role": "user", "content": f"{key[:9]}\n{output}"})
                reply = await http.post(
                    "/v1/chat/completions", data=b'{"messages": [%s]}' % history, headers={"x-api-key": key}
                )
                history += b",%s," % orjson.dumps((await reply.json())["choices"][0]["message"])
        return web.Response()

    application = web.Application()
    application.router.add_post("/", play)
    web.run_app(application, path=path, backlog=4096, print=None)


def measuring(path, folder):
    async def run_agent(agent, _task, session, _sandbox):
        with agent.gateway.register(session) as key:
            own = {"connector": aiohttp.UnixConnector(path), "timeout": aiohttp.ClientTimeout()}
            async with aiohttp.ClientSession(**own, raise_for_status=True) as http:
                await http.post("http://clients/", json=[agent.gateway._runner.addresses[0], key])
        return AgentOutcome(session.ending or Ending.FINISHED)

    async def tick(delays):
        while True:
            began = time.monotonic()
            await asyncio.sleep(TICK)
            late = time.monotonic() - began - TICK
            delays.extend(late - TICK * missed for missed in range(1 + int(late / TICK)))

    async def timed(training, run=TrainLoop.run):
        ticking = asyncio.create_task(tick(delays := array("d")))
        await run(training)
        ticking.cancel()
        (folder.path / "delays").write_bytes(delays)

    ProgramAgent.run, TrainLoop.run = run_agent, timed


def main(turns, turn_seconds):
    tokenizer = Tokenizer.from_file(str(model_folder(load_recipe("starter").model, lambda *_: None) / "tokenizer.json"))
    code = tokenizer.encode("".join(path.read_text() for path in sorted((ROOT / "appliance").rglob("*.py")))).ids
    size = TOKENS // turns - SAMPLED - 15
    outputs = [tokenizer.decode(code[turn * size : (turn + 1) * size]) for turn in range(turns)]
    with state_folder() as folder:
        words = f"agent.name=command agent.command=true agent.max_turns={turns} agent.max_turn_tokens=512"
        words += " model.context=70000 train.steps=1 train.groups=32 train.group_size=16 train.concurrency=512"
        path = str(folder / "clients")
        multiprocessing.get_context("fork").Process(target=clients, args=(path, outputs), daemon=True).start()
        pace = {"turn_seconds": turn_seconds, "tokens": SAMPLED}
        run = Run("long", [tasks_in(folder / "tasks", 32), *words.split()], pace, partial(measuring, path))
        peak = max(size for _, size in run.memory())
        with run.finished() as reader:
            query = "SELECT count(DISTINCT episode), sum(length(given) + length(sampled)) / 4, max(segment) FROM turns"
            episodes, tokens, segment = reader.db.execute(query).fetchone()
            at_once = reader.db.execute("SELECT max(acting) < min(grading) FROM episodes").fetchone()[0]
            assert (episodes, segment, at_once) == (EPISODES, 0, True) and reader.steps()[0].trained_groups
        delays = sorted(array("d", (run.folder.path / "delays").read_bytes()))
    print(f"{episodes} episodes of {tokens // episodes} tokens, in {len(delays) * TICK:.0f} s.")
    print(f"The supervisor's peak: {peak / 2**30:.2f} GiB.")
    middle, high, worst = (1000 * delays[int(share * (len(delays) - 1))] for share in (0.5, 0.99, 1))
    print(f"Delay: median {middle:.0f} ms, 99th percentile {high:.0f} ms, worst {worst:.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=64)
    parser.add_argument("--turn-seconds", type=float, default=4.0, help="The engine's mean time for a turn.")
    main(**vars(parser.parse_args()))
