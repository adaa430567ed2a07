"""One episode's use of the model: its budget, its turns, and why it had to end."""

import asyncio
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from appliance.errors import ApplianceError, EngineError
from appliance.gateway.clients.sglang import PromptWriter, Sampling, SGLangClient
from appliance.gateway.tokens.template import ChatTemplate
from appliance.gateway.transcript import Transcript
from appliance.records import Ending, Message, Turn
from appliance.utils.clock import Clock

# SGLang refuses a prompt within six tokens of the window, and stops two tokens short of it.
PROMPT_MARGIN, _TOTAL_MARGIN = 6, 2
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


@dataclass
class SegmentBuilder:
    """A segment as it grows. Each prompt is the last prompt, the ids that were sampled, and the new messages."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    segment: int | None = None


class Session:
    def __init__(
        self,
        engine: SGLangClient,
        template: ChatTemplate,
        budget: Budget,
        routing_key: str,
        on_turn: Callable[[Turn], None],
    ) -> None:
        self.template = template
        self.budget = budget
        self.turns = 0
        self.ending: Ending | None = None
        """The limit that the last request ran into."""
        self.failure: ApplianceError | None = None
        self.over = asyncio.Event()
        self.clock = Clock()
        self.transcript: Transcript | None = None
        self.abandoned = False
        """Whether the agent's last request was withdrawn while a pause held it."""
        self.reached = False
        self.refused = ""
        """Why the gateway last refused a request."""
        self._engine = engine
        self._routing_key = routing_key
        self._writer = PromptWriter()
        self._on_turn = on_turn
        self.under_way = 0
        self._segments = 0
        self._finishes: set[str] = set()
        self.reasoning_cut_off = False
        """Whether a reply with reasoning in it was cut off."""
        self.on_first_prompt: Callable[[list[Message]], None] = lambda _: None

    @property
    def turns_left(self) -> int:
        return self.budget.turns - self.turns - self.under_way

    @property
    def flags(self) -> tuple[str, ...]:
        names = {"turn_tokens": "turn_cut_off", "malformed_call": "malformed_call"}
        flags = tuple(flag for finish, flag in names.items() if finish in self._finishes)
        return (*flags, "reasoning_cut_off") if self.reasoning_cut_off else flags

    def note_prompt(self, messages: list[Message]) -> None:
        """Report the episode's first prompt, which a turn shows only once its reply has ended."""
        if not self.turns and not self.under_way:
            self.on_first_prompt(messages)

    def limit(self, ending: Ending) -> LimitReached:
        self.ending = ending
        self.over.set()
        return LimitReached(ending)

    async def turn(
        self,
        chain: SegmentBuilder,
        given: Sequence[int],
        messages: list[Message],
        stop: Sequence[str] = (),
        finished: Callable[[Turn], None] = lambda _: None,
    ) -> Turn:
        """`finished` sees the turn before it is stored, and may change its `reply` and `finish`."""
        if self.turns_left <= 0:
            raise self.limit(Ending.TURN_LIMIT)
        self.note_prompt(messages)
        if not self._fits(len(chain.tokens) + len(given)):
            raise self.limit(Ending.CONTEXT_LIMIT)
        turn = Turn(0, 0, messages, array("i", given), time.time())
        prompt = chain.tokens + turn.prompt_ids
        self.under_way += 1
        try:
            await self._sit_out_pause()
            await self._sample(turn, prompt, Sampling(self.budget.temperature, stop, self.template.stop_ids))
            self.ending = self.failure = None
        except EngineError as error:
            self.failure = error
            self.over.set()
            raise
        finally:
            self.under_way -= 1
            # Tokens sampled before a time-out were sampled all the same.
            if turn.completion_ids:
                turn.reply = self.template.text(prompt, turn.completion_ids)
                prompt += turn.completion_ids
                chain.tokens = prompt
                finished(turn)
                self._keep(turn, chain)
        if turn.finish == "context":
            self.limit(Ending.CONTEXT_LIMIT)
        return turn

    async def _sit_out_pause(self) -> None:
        try:
            await self.clock.going()
        except asyncio.CancelledError:
            self.abandoned = True
            raise
        self.abandoned = False

    def _fits(self, tokens: int) -> bool:
        return tokens < self.budget.context - PROMPT_MARGIN

    async def _sample(self, turn: Turn, prompt: "array[int]", sampling: Sampling) -> None:
        room = self.budget.context - _TOTAL_MARGIN - len(prompt)
        limit, empty_aborts = min(self.budget.turn_tokens, room), 0
        while not turn.finish:
            so_far = prompt + turn.completion_ids if turn.completion_ids else prompt
            part = await self._engine.generate(
                so_far, limit - len(turn.completion_ids), sampling, self._routing_key, self._writer
            )
            turn.completion_ids.extend(part.tokens)
            turn.logprobs.extend(part.logprobs)
            turn.versions.extend([part.version] * len(part.tokens))
            if part.finish == "stop" or (part.finish == "abort" and self._has_stopped(turn, prompt, sampling)):
                turn.finish = "stop"
            elif len(turn.completion_ids) >= self.budget.turn_tokens:
                turn.finish = "turn_tokens"
            elif part.finish == "length" or not self._fits(len(prompt) + len(turn.completion_ids)):
                turn.finish = "context"
            elif not part.tokens:
                if (empty_aborts := empty_aborts + 1) > _MAX_EMPTY_ABORTS:
                    raise EngineError(f"The engine aborted one request {empty_aborts} times without a token.")
                await asyncio.sleep(0.01 * empty_aborts)

    def _has_stopped(self, turn: Turn, prompt: Sequence[int], sampling: Sampling) -> bool:
        """An abort can land on the very token that ends the reply."""
        if not turn.completion_ids or turn.completion_ids[-1] in sampling.stop_ids:
            return bool(turn.completion_ids)
        return any(each in self.template.text(prompt, turn.completion_ids) for each in sampling.stop)

    def _keep(self, turn: Turn, chain: SegmentBuilder) -> None:
        if chain.segment is None:
            chain.segment, self._segments = self._segments, self._segments + 1
        turn.number, turn.segment, turn.ended = self.turns, chain.segment, time.time()
        self.turns += 1
        self._finishes.add(turn.finish)
        self._on_turn(turn)


def up_to_stop(text: str, stop: Sequence[str]) -> tuple[str, str]:
    """The text before the first stop string, and that string."""
    at, found = min(((text.find(each), each) for each in stop if each in text), default=(len(text), ""))
    return text[:at], found
