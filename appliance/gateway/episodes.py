"""The routes by which another trainer opens episodes on the gateway, and collects their tokens."""

import asyncio
import hmac
import secrets
from contextlib import ExitStack
from dataclasses import dataclass

import orjson
from aiohttp import web

from appliance.gateway.apis.exchange import Problem
from appliance.gateway.clients.engine import EngineClient
from appliance.gateway.server import Gateway, keys_of, refusal
from appliance.gateway.session import Budget, Session
from appliance.gateway.tokens.session import EngineSession
from appliance.gateway.tokens.template import ChatTemplate
from appliance.records import Ending, Turn, segments_of

_MAX_OPEN = 10_000


@dataclass(frozen=True)
class _Open:
    session: Session
    turns: list[Turn]
    admission: ExitStack


class EpisodeRoutes:
    def __init__(
        self, gateway: Gateway, engine: EngineClient, template: ChatTemplate, budget: Budget, admin_key: str
    ) -> None:
        self._gateway = gateway
        self._parts = (engine, template, budget)
        self._admin_key = admin_key.encode(errors="surrogateescape")
        self._open: dict[str, _Open] = {}
        gateway.application.router.add_post("/episodes", self._begin)
        gateway.application.router.add_delete("/episodes/{id}", self._end)

    async def _begin(self, request: web.Request) -> web.Response:
        if not self._is_admin(request):
            return _not_admin()
        if len(self._open) >= _MAX_OPEN:
            return refusal(
                Problem(429, "too_many_episodes", f"{_MAX_OPEN} episodes are open. DELETE those that are over.")
            )
        name, turns = secrets.token_hex(8), list[Turn]()
        episode = self._open[name] = _Open(EngineSession(*self._parts, name, turns.append), turns, ExitStack())
        key = episode.admission.enter_context(self._gateway.register(episode.session))
        return web.json_response({"id": name, "key": key})

    async def _end(self, request: web.Request) -> web.Response:
        if not self._is_admin(request):
            return _not_admin()
        if not (episode := self._open.pop(request.match_info["id"], None)):
            return refusal(Problem(404, "not_found", "No such episode is open."))
        session = episode.session
        episode.admission.close()
        # A cancelled reply still hands in the tokens that it had.
        while session.under_way:
            await asyncio.sleep(0)
        answer = {
            "ending": Ending.INFRA_ERROR if session.failure else session.ending or Ending.FINISHED,
            "segments": segments_of(episode.turns),
            "finishes": [turn.finish or "cancelled" for turn in episode.turns],
        }
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    def _is_admin(self, request: web.Request) -> bool:
        return hmac.compare_digest(keys_of(request)[0].encode(errors="surrogateescape"), self._admin_key)


def _not_admin() -> web.Response:
    return refusal(Problem(401, "invalid_api_key", "This route takes APPLIANCE_ADMIN_KEY as its bearer key."))
