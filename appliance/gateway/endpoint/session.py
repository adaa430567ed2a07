"""One episode's use of an endpoint. The budget is the same as in training, counted in the server's own tokens."""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from appliance.errors import EngineError
from appliance.gateway.clients.openai import OpenAIClient, Overflow
from appliance.gateway.clients.openai_wire import Answer, encode_json, estimated_tokens, tool_row
from appliance.gateway.messages import BadRequest, Json, Tool
from appliance.gateway.session import Budget, SegmentBuilder, Session
from appliance.records import Ending, Turn

NO_TOKENS: Any = None
"""In the place of the engine and the template, which nothing on the way to an endpoint uses."""
_UNKNOWN_TOKEN = -1
_LEAST_REPLY = 16
_MOST_CHARACTERS_IN_A_TOKEN = 32


class EndpointSession(Session):
    def __init__(
        self, endpoint: OpenAIClient, budget: Budget, on_turn: Callable[[Turn], None], on_record: Callable[[Json], None]
    ) -> None:
        super().__init__(NO_TOKENS, NO_TOKENS, budget, "", on_turn)
        self.unanswered_seconds = 0.0
        """How long the episode has waited for requests that came to nothing."""
        self._endpoint = endpoint
        self._on_record = on_record
        self._pauses = 0

    async def ask(self, rows: Sequence[Json], tools: Sequence[Tool], extra_tokens: int = 0) -> tuple[Answer, str]:
        """The answer, and the turn's `finish`. `extra_tokens` are not charged to the turn."""
        if self.turns_left <= 0:
            raise self.limit(Ending.TURN_LIMIT)
        context, prompt = self.budget.context, encode_json([rows, list(map(tool_row, tools))]).decode()
        if len(prompt) > _MOST_CHARACTERS_IN_A_TOKEN * context:
            raise self.limit(Ending.CONTEXT_LIMIT)
        wanted = self.budget.turn_tokens + extra_tokens
        self.under_way += 1
        try:
            answer, limit = await self._fitted(rows, tools, min(wanted, context))
        except (EngineError, BadRequest) as error:
            self.failure = error if isinstance(error, EngineError) else EngineError(str(error))
            self.over.set()
            raise self.failure from None
        finally:
            self.under_way -= 1
        self.ending = self.failure = None
        given = answer.prompt_tokens or estimated_tokens(prompt)
        sampled = answer.sampled_tokens or estimated_tokens(answer.entry.text + repr(answer.entry.calls or "")) or 1
        if given >= context:
            raise self.limit(Ending.CONTEXT_LIMIT)
        full = given + sampled > context or (answer.cut_off and limit < wanted)
        answer = replace(answer, prompt_tokens=given, sampled_tokens=min(sampled, context))
        return answer, "context" if full else "turn_tokens" if answer.cut_off else "stop"

    def keep(self, turn: Turn, chain: SegmentBuilder, sampled_tokens: int, record: Json) -> None:
        turn.completion_ids = array("i", [_UNKNOWN_TOKEN]) * sampled_tokens
        turn.logprobs, turn.versions = array("f", [0]) * sampled_tokens, array("i", [0]) * sampled_tokens
        self._keep(turn, chain)
        self._on_record({"segment": turn.segment, "finish": turn.finish} | record)
        if turn.finish == "context":
            self.limit(Ending.CONTEXT_LIMIT)

    async def _fitted(self, rows: Sequence[Json], tools: Sequence[Tool], limit: int) -> tuple[Answer, int]:
        """A server refuses a prompt that fits if the longest reply would not. An engine of ours would go on."""
        while True:
            began, answered = self.clock.now(), False
            try:
                answer = await self._endpoint.complete(rows, tools, limit, self.budget.temperature, self._pause)
                answered = True
                return answer, limit
            except Overflow:
                if (limit := limit // 2) < _LEAST_REPLY:
                    raise self.limit(Ending.CONTEXT_LIMIT) from None
            finally:
                self.unanswered_seconds += 0 if answered else self.clock.now() - began

    async def _pause(self, seconds: float) -> None:
        """A busy server takes nothing from the agent's time."""
        self._pauses += 1
        self.clock.freeze()
        try:
            await asyncio.sleep(seconds)
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.clock.thaw()
