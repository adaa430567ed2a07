"""One episode's conversation. Each prompt is the last prompt, the ids that were sampled, and the new messages."""

import asyncio
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from appliance.errors import EngineError
from appliance.gateway.engine import Engine, Sampling
from appliance.gateway.template import ChatTemplate
from appliance.records import Ending, Message, Turn

# SGLang refuses a prompt within six tokens of the window, and stops two tokens short of it.
_PROMPT_MARGIN, _TOTAL_MARGIN = 6, 2
_MAX_EMPTY_ABORTS = 100


@dataclass(frozen=True)
class Budget:
    context: int
    turns: int
    turn_tokens: int
    temperature: float


class LimitReached(BaseException):
    """Ends an episode. It is no `Exception`, so that an agent's own error handling lets it through."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.value)
        self.ending = ending


class Chat:
    def __init__(
        self, engine: Engine, template: ChatTemplate, budget: Budget, key: str, on_turn: Callable[[Turn], None]
    ) -> None:
        self._engine = engine
        self._template = template
        self._budget = budget
        self._key = key
        self._on_turn = on_turn
        self._lock = asyncio.Lock()
        self._tokens: list[int] = []
        self._segment = 0
        self._turns = 0
        self._full = False

    @property
    def turns_left(self) -> int:
        return self._budget.turns - self._turns

    def restart(self) -> None:
        """Forget the conversation. What was sampled so far is still trained, as a segment of its own."""
        self._segment += bool(self._tokens)
        self._tokens, self._full = [], False

    async def reply(self, *messages: Message, prefill: str = "", stop: Sequence[str] = ()) -> str:
        """Add `messages` and return what the model writes after `prefill`, up to the first `stop` string."""
        async with self._lock:
            if not self.turns_left:
                raise LimitReached(Ending.TURN_LIMIT)
            if self._tokens:
                given = self._template.continuation(self._tokens[-1], messages, prefill)
            else:
                given = self._template.opening(messages, prefill)
            prompt = self._tokens + given
            if self._full or not self._fits(prompt):
                self._full = True
                raise LimitReached(Ending.CONTEXT_LIMIT)
            turn = Turn(self._turns, self._segment, list(messages), array("i", given), time.time())
            try:
                await self._sample(turn, prompt, Sampling(self._budget.temperature, stop, self._template.stop_ids))
            finally:
                # Tokens sampled before a time-out were sampled all the same.
                text = self._template.text(prompt, turn.sampled)
                if turn.sampled:
                    self._keep(turn, prompt, prefill + text)
            return text[: min((text.find(each) for each in stop if each in text), default=len(text))]

    def _fits(self, prompt: list[int]) -> bool:
        return len(prompt) < self._budget.context - _PROMPT_MARGIN

    async def _sample(self, turn: Turn, prompt: list[int], sampling: Sampling) -> None:
        room = self._budget.context - _TOTAL_MARGIN - len(prompt)
        limit, empty_aborts = min(self._budget.turn_tokens, room), 0
        while not turn.finish:
            so_far = prompt + turn.sampled.tolist()
            part = await self._engine.generate(so_far, limit - len(turn.sampled), sampling, self._key)
            turn.sampled.extend(part.tokens)
            turn.logprobs.extend(part.logprobs)
            turn.versions.extend([part.version] * len(part.tokens))
            if part.finish == "stop":
                turn.finish = "stop"
            elif len(turn.sampled) >= self._budget.turn_tokens:
                turn.finish = "turn_tokens"
            elif part.finish == "length" or not self._fits(so_far + part.tokens):
                turn.finish = "context"
            elif not part.tokens:
                if (empty_aborts := empty_aborts + 1) > _MAX_EMPTY_ABORTS:
                    raise EngineError(f"The engine aborted one request {empty_aborts} times without a token.")
                await asyncio.sleep(0.01 * empty_aborts)

    def _keep(self, turn: Turn, prompt: list[int], reply: str) -> None:
        turn.reply, turn.ended = reply, time.time()
        self._tokens = prompt + turn.sampled.tolist()
        self._turns += 1
        self._full = turn.finish == "context"
        self._on_turn(turn)
