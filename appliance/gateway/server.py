"""The gateway's HTTP side. A key admits an agent to one episode, in whichever API it speaks."""

import asyncio
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import orjson
from aiohttp import web

from appliance.errors import EngineError, UserError
from appliance.gateway.apis.anthropic_messages import AnthropicMessage
from appliance.gateway.apis.chat_completions import ChatCompletion
from appliance.gateway.apis.exchange import MODEL, Exchange, Problem
from appliance.gateway.apis.responses import Response
from appliance.gateway.messages import BadRequest, ChatMessage, Json, Reply
from appliance.gateway.session import Conversation, LimitReached, Session
from appliance.records import Ending
from appliance.utils.files import MIB
from appliance.utils.text import one_line

HEARTBEAT_SECONDS = 5.0
_MAX_BODY = 16 * MIB
_LONG_BODY = 4096
_MAX_REQUESTS = 32
"""At once, in one episode."""
_ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": Response,
    "/v1/messages": AnthropicMessage,
}
_CLOSED = (401, "invalid_api_key", "The API key is unknown, or its episode has ended.")


@dataclass
class _Client:
    conversation: Conversation
    earlier: dict[str, list[ChatMessage]] = field(default_factory=dict)
    replies: set[asyncio.Task[Reply]] = field(default_factory=set)


class Gateway:
    def __init__(self) -> None:
        self._guests: dict[str, _Client] = {}
        self._turnstile = asyncio.Lock()
        self.application = web.Application(client_max_size=_MAX_BODY)
        for path, api in _ROUTES.items():
            self.application.router.add_post(path, partial(self._serve, api))
        self.application.router.add_post("/v1/messages/count_tokens", self._count)
        self.application.router.add_get("/v1/models", self._models)
        self.application.router.add_get("/v1/models/{name:.+}", self._models)
        self.application.router.add_route("*", "/v1/{rest:.*}", _not_found)
        # Cancelling a handler closes its request to the engine, which then stops generating.
        self._runner = web.AppRunner(self.application, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def listen_unix(self, path: Path | str) -> None:
        await web.UnixSite(await self._ready(), path, backlog=4096).start()

    async def listen_tcp(self, host: str, port: int) -> int:
        await web.TCPSite(await self._ready(), host, port, backlog=4096).start()
        return int(self._runner.addresses[-1][1])

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def register(self, session: Session) -> Iterator[str]:
        key = f"sk-{secrets.token_hex(24)}"
        self._guests[key] = _Client(session.new_conversation())
        try:
            yield key
        finally:
            for reply in self._guests.pop(key).replies:
                reply.cancel()

    async def _ready(self) -> web.AppRunner:
        if not self._runner.server:
            await self._runner.setup()
        return self._runner

    def _guest(self, request: web.Request) -> _Client:
        if not (guest := next(filter(None, map(self._guests.get, keys_of(request))), None)):
            raise Problem(*_CLOSED)
        guest.conversation.session.reached = True
        return guest

    async def _serve(self, api: type[Exchange], request: web.Request) -> web.StreamResponse:
        try:
            with _refusing(self._guest(request).conversation.session):
                body = await _body(request, self._turnstile)
                # The episode may have ended while the body arrived.
                guest = self._guest(request)
                exchange = api(body, guest.earlier)
                # It repeats the whole history, and would be kept for as long as the engine works.
                del body
                if len(guest.replies) >= _MAX_REQUESTS:
                    raise Problem(429, "rate_limit_exceeded", f"An episode may have {_MAX_REQUESTS} requests at once.")
            guest.replies.add(work := asyncio.create_task(_reply(guest.conversation, exchange)))
            try:
                return await _answer(request, exchange, work)
            finally:
                work.cancel()
                guest.replies.discard(work)
        except Problem as problem:
            return refusal(problem, api)

    async def _count(self, request: web.Request) -> web.Response:
        try:
            conversation = self._guest(request).conversation
            with _refusing(conversation.session):
                exchange = AnthropicMessage(await _body(request, self._turnstile), {})
                return web.json_response({"input_tokens": await conversation.count(exchange.history, exchange.tools)})
        except Problem as problem:
            return refusal(problem, AnthropicMessage)

    async def _models(self, request: web.Request) -> web.Response:
        try:
            context = self._guest(request).conversation.session.budget.context
        except Problem as problem:
            return refusal(problem)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "appliance", "max_model_len": context}
        # Anthropic's fields lie beside OpenAI's.
        model |= {"type": "model", "display_name": MODEL, "created_at": "1970-01-01T00:00:00Z"}
        listing = {"object": "list", "data": [model], "has_more": False, "first_id": MODEL, "last_id": MODEL}
        return web.json_response(model if "name" in request.match_info else listing)


def keys_of(request: web.Request) -> list[str]:
    return [request.headers.get("Authorization", "").partition(" ")[2].strip(), request.headers.get("x-api-key", "")]


def refusal(problem: Problem, api: type[Exchange] = ChatCompletion) -> web.Response:
    return web.json_response(api.error(problem), status=problem.status)


async def _not_found(request: web.Request) -> web.Response:
    message = f"The gateway serves POST {', '.join(_ROUTES)}."
    return refusal(Problem(404, "not_found", message), AnthropicMessage if "messages" in request.path else Response)


async def _body(request: web.Request, turnstile: asyncio.Lock) -> Json:
    too_large = Problem(413, "request_too_large", f"A request may have {_MAX_BODY // MIB} MiB.")
    if (request.content_length or 0) > _MAX_BODY:
        raise too_large
    try:
        data = await request.read()
        if len(data) > _LONG_BODY:
            # One in each round of the event loop. Hundreds at once would hold up its timers and the controls.
            async with turnstile:
                await asyncio.sleep(0)
        try:
            body = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            if "surrogate" not in error.msg:
                raise
            # JavaScript cuts text in the middle of an emoji.
            body = json.loads(data)
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise BadRequest(f"The body is not valid JSON: {one_line(str(error))}") from None
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.")
    return body


@contextmanager
def _refusing(session: Session) -> Iterator[None]:
    try:
        yield
    except (BadRequest, UserError, RecursionError) as error:
        session.refused = "The request is nested too deeply." if isinstance(error, RecursionError) else str(error)
        raise Problem(400, "invalid_request", session.refused) from None
    except Problem as problem:
        session.refused = problem.message
        raise


async def _reply(conversation: Conversation, exchange: Exchange) -> Reply:
    try:
        with _refusing(conversation.session):
            return await conversation.reply(exchange.history, exchange.tools, exchange.stop)
    except LimitReached as limit:
        if limit.ending == Ending.TURN_LIMIT:
            raise Problem(400, "turn_limit_reached", "The episode has used all its turns.") from None
        return Reply(ChatMessage("assistant", ""), "length", prompt_tokens=conversation.session.budget.context)
    except EngineError as error:
        raise Problem(502, "engine_error", error.cause) from None


async def _answer(request: web.Request, exchange: Exchange, work: asyncio.Task[Reply]) -> web.StreamResponse:
    def result() -> Reply:
        if work.cancelled():
            raise Problem(*_CLOSED)
        return work.result()

    # A stream begins only with the reply or the first heartbeat, so that a quick refusal has its own status.
    await asyncio.wait([work], timeout=HEARTBEAT_SECONDS if exchange.stream else None)
    if not exchange.stream:
        return web.json_response(exchange.answer(result()))
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    if work.done():
        return web.Response(
            body=b"".join([exchange.opening(result().prompt_tokens), *exchange.events(result())]), headers=headers
        )
    await (stream := web.StreamResponse(headers=headers)).prepare(request)
    with suppress(ConnectionError):
        await stream.write(exchange.opening(0))
        while not (await asyncio.wait([work], timeout=HEARTBEAT_SECONDS))[0]:
            await stream.write(exchange.heartbeat())
        try:
            await stream.write(b"".join(exchange.events(result())))
        except Problem as problem:
            await stream.write(exchange.failure(problem))
    return stream
