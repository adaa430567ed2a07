import asyncio

import pytest
from aiohttp import web

from appliance.errors import EngineError
from appliance.gateway.chat import Chat
from appliance.gateway.session import Budget, LimitReached
from appliance.gateway.tokens.session import EngineSession
from appliance.records import Ending, Message, segments_of
from tests.support.engine import END, answer, scripted_engine, tokens_of

HELLO = Message("user", "Hello")


def chat_with(engine, template, context=512, turns=5, turn_tokens=20):
    kept = []
    return Chat(
        EngineSession(engine, template, Budget(context, turns, turn_tokens, 0.7), "episode-7", kept.append)
    ), kept


async def test_what_was_sampled_is_kept_and_never_tokenized_again(template, real_model):
    odd = [token for letter in "hello" for token in tokens_of(real_model, letter)]
    assert odd != tokens_of(real_model, "hello")
    async with scripted_engine([answer([*odd, END]), answer([50, END])]) as (engine, seen):
        chat, turns = chat_with(engine, template)
        assert await chat.reply(HELLO, prefill="Well, ") == "hello"
        await chat.reply(Message("user", "More"))
    first, second = (each["input_ids"] for each in seen)
    assert second[: len(first) + 6] == [*first, *odd, END]
    (segment,) = segments_of(turns)
    assert segment.tokens == [*second, 50, END]
    trained = [(t, p) for t, p, kept in zip(segment.tokens, segment.logprobs, segment.loss_mask, strict=True) if kept]
    assert trained == [(token, -token / 65536) for token in (*odd, END, 50, END)]
    assert (seen[0]["sampling_params"]["temperature"], seen[0]["headers"]["X-SMG-Routing-Key"]) == (0.7, "episode-7")


async def test_an_aborted_generation_continues_on_the_new_weights(template):
    async def update():
        engine.now_serving(4, "new")
        return answer([50, 51], "abort", "old")

    async with scripted_engine([update(), answer([], "abort"), answer([52, END], label="new")]) as (engine, seen):
        engine.now_serving(3, "old")
        chat, turns = chat_with(engine, template)
        await chat.reply(HELLO)
    assert (list(turns[0].completion_ids), list(turns[0].versions)) == ([50, 51, 52, END], [3, 3, 4, 4])
    assert seen[2]["input_ids"] == [*seen[0]["input_ids"], 50, 51]
    assert seen[2]["sampling_params"]["max_new_tokens"] == 18


async def test_new_turns_wait_for_a_weight_update(template):
    async with scripted_engine([answer([END])]) as (engine, seen):
        with engine.hold_requests():
            reply = asyncio.create_task(chat_with(engine, template)[0].reply(HELLO))
            await asyncio.sleep(0.2)
            assert not seen
        await reply
    assert len(seen) == 1


async def test_a_turns_own_cap_and_a_full_window_are_told_apart(template):
    def endless(request):
        return answer([50] * request["sampling_params"]["max_new_tokens"], "length")

    async with scripted_engine(endless) as (engine, _):
        chat, turns = chat_with(engine, template, context=100, turn_tokens=40)
        await chat.reply(HELLO)
        await chat.reply(HELLO)
        with pytest.raises(LimitReached) as limit:
            await chat.reply(HELLO)
    assert ([turn.finish for turn in turns], limit.value.ending) == (["turn_tokens", "context"], Ending.CONTEXT_LIMIT)
    assert len(segments_of(turns)[0].tokens) == 98


async def test_a_restart_begins_a_segment_and_keeps_counting_turns(template):
    async with scripted_engine(lambda _: answer([50, END])) as (engine, seen):
        chat, turns = chat_with(engine, template, turns=2)
        for _ in range(2):
            await chat.reply(HELLO)
            chat.restart()
        with pytest.raises(LimitReached, match="turn_limit"):
            await chat.reply(HELLO)
    assert len(segments_of(turns)) == 2 and seen[0]["input_ids"] == seen[1]["input_ids"]


@pytest.mark.parametrize("bad", [{"status": 500, "text": "boom"}, {"text": "{}"}, {"text": "<html>"}])
async def test_an_unusable_answer_is_the_engines_fault(template, bad):
    async with scripted_engine([web.Response(**bad)]) as (engine, _):
        with pytest.raises(EngineError):
            await chat_with(engine, template)[0].reply(HELLO)


async def test_a_site_proxy_gets_no_internal_call(template, monkeypatch):
    calls = []

    def proxy(reader, writer):
        calls.append(writer)
        writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as server:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "10.0.0.0/8")
        async with scripted_engine([answer([END])]) as (engine, seen):
            await chat_with(engine, template)[0].reply(HELLO)
    assert (len(seen), calls) == (1, [])
