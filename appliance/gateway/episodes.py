"""The routes by which another trainer opens episodes on the gateway, and collects their tokens."""

import asyncio
import hmac
import secrets
from contextlib import ExitStack
from dataclasses import dataclass

import orjson
from aiohttp import web

from appliance.gateway.apis.exchange import ApiError
from appliance.gateway.clients.engine import EngineClient
from appliance.gateway.server import Gateway, api_keys, error_response
from appliance.gateway.session import Budget, Session
from appliance.gateway.tokens.session import EngineSession
from appliance.gateway.tokens.template import ChatTemplate
from appliance.records import Ending, Turn, segments_of

_MAX_OPEN = 10_000


@dataclass(frozen=True)
class _OpenEpisode:
    session: Session
    turns: list[Turn]
    registration: ExitStack


class EpisodeRoutes:
    """Adds `POST /episodes` and `DELETE /episodes/{id}` to a gateway. Both take the admin key."""

    def __init__(
        self, gateway: Gateway, engine: EngineClient, template: ChatTemplate, budget: Budget, admin_key: str
    ) -> None:
        self._gateway = gateway
        self._engine = engine
        self._template = template
        self._budget = budget
        self._admin_key = admin_key.encode(errors="surrogateescape")
        self._open_episodes: dict[str, _OpenEpisode] = {}
        gateway.application.router.add_post("/episodes", self._begin)
        gateway.application.router.add_delete("/episodes/{id}", self._end)

    async def _begin(self, request: web.Request) -> web.Response:
        if not self._is_admin(request):
            return _not_admin()
        if len(self._open_episodes) >= _MAX_OPEN:
            return error_response(
                ApiError(429, "too_many_episodes", f"{_MAX_OPEN} episodes are open. DELETE those that are over.")
            )
        episode_id = secrets.token_hex(8)
        turns: list[Turn] = []
        session = EngineSession(
            self._engine, self._template, self._budget, routing_key=episode_id, on_turn=turns.append
        )
        registration = ExitStack()
        key = registration.enter_context(self._gateway.register(session))
        self._open_episodes[episode_id] = _OpenEpisode(session, turns, registration)
        return web.json_response({"id": episode_id, "key": key})

    async def _end(self, request: web.Request) -> web.Response:
        if not self._is_admin(request):
            return _not_admin()
        episode = self._open_episodes.pop(request.match_info["id"], None)
        if not episode:
            return error_response(ApiError(404, "not_found", "No such episode is open."))
        session = episode.session
        episode.registration.close()
        # A cancelled reply still hands in the tokens that it had.
        while session.requests_in_flight:
            await asyncio.sleep(0)
        answer = {
            "ending": Ending.INFRA_ERROR if session.failure else session.ending or Ending.FINISHED,
            "segments": segments_of(episode.turns),
            "finishes": [turn.finish or "cancelled" for turn in episode.turns],
        }
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    def _is_admin(self, request: web.Request) -> bool:
        bearer_key, _ = api_keys(request)
        return hmac.compare_digest(bearer_key.encode(errors="surrogateescape"), self._admin_key)


def _not_admin() -> web.Response:
    return error_response(ApiError(401, "invalid_api_key", "This route takes APPLIANCE_ADMIN_KEY as its bearer key."))
