"""What a real engine does too rarely to be caught at it."""

import asyncio
import math

import orjson
import pytest
from aiohttp import web

from appliance.errors import EngineError
from appliance.gateway.clients.engine import Sampling
from appliance.gateway.clients.sglang import PromptWriter, SGLangClient
from tests.support.engine import END, answer, scripted_engine

SAMPLING = Sampling(1.0, ["</a>"], [END])


def reply(logprob=-1.0, token=50, text="", count=1, **finish):
    meta = {"finish_reason": {"type": "stop"} | finish, "completion_tokens": count}
    return web.json_response({"text": text, "meta_info": meta | {"output_token_logprobs": [[logprob, token, None]]}})


async def generated(response):
    async with scripted_engine([response]) as (engine, _):
        return await engine.generate([1], 1, SAMPLING, "key")


@pytest.mark.parametrize(
    "fault",
    [{"logprob": each} for each in (None, math.nan, math.inf, -math.inf, "nan", "-inf")]
    + [{"matched": "NaN happened"}, {"type": "new"}, {"type": None}, {"token": None}, {"count": 2}],
    ids=str,
)
async def test_what_cannot_be_trained_on_is_refused(fault):
    assert (await generated(reply())).logprobs == [-1.0]
    with pytest.raises(EngineError, match="unusable"):
        await generated(reply(**fault))


@pytest.mark.parametrize("finish", ["abort", "length"])
async def test_a_reply_that_ended_just_as_it_was_cut_has_stopped(finish):
    assert (await generated(reply(type=finish, token=END))).finish == "stop"
    assert (await generated(reply(type=finish, text="x</a>"))).finish == "stop"
    assert (await generated(reply(type=finish, text="x</a"))).finish == finish


async def test_a_server_that_closes_idle_connections_fails_no_request():
    async def serve(reader, writer):
        """The worst case: the connection's time is up just as the next request arrives."""
        await reader.readuntil(b'"return_logprob":true}')
        body = answer([END]).body
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        await reader.read(1)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        engine = SGLangClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        for _ in range(3):
            assert (await engine.generate([1], 1, SAMPLING, "key")).tokens == [END]
        await engine.close()


async def test_no_request_slips_between_two_holds():
    async with scripted_engine([answer([END], label="new")]) as (engine, _):
        with engine.hold_requests():
            request = asyncio.create_task(engine.generate([1], 1, SAMPLING, "key"))
            await asyncio.sleep(0)
        with engine.hold_requests():
            await asyncio.sleep(0)
            engine.now_serving(1, "new")
        assert (await request).version == 1


def test_a_prompt_is_written_whole_whatever_came_before():
    writer, long = PromptWriter(), list(range(5000))
    for prompt in ([1, 2], [1, 2, 3], [1, 2, 3], [1, 2], [1, 9, 3], long, [*long, 7], [], [4]):
        assert orjson.loads(orjson.dumps(writer.write(prompt))) == prompt
