"""Plays an episode with the expert in the engine's place. The agent, the gateway and the budget are a run's own."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from appliance.gateway.clients.sglang import Sampling
from appliance.gateway.endpoint.session import NO_TOKENS
from appliance.gateway.messages import ChatMessage
from appliance.gateway.session import Budget, SegmentBuilder, Session
from appliance.gateway.tokens.template import ChatTemplate
from appliance.gym.demonstrations.expert.expert import Check, Expert, Fix, Limits, checks_of
from appliance.gym.demonstrations.expert.knowledge import CannotDemonstrate, Move, Moves
from appliance.gym.demonstrations.expert.toolsets import toolset_of
from appliance.recipe.schema import Recipe
from appliance.records import Ending, Episode, Group, Task, Turn, Verdict
from appliance.rollout.episode import EpisodeRunner

GAVE_UP = "not_demonstrated"
"""The flag of an episode that the expert could not finish. Its error says why."""
_TURN_MARGIN = 2
_CHECK_SECONDS = 60


class _GoldSession(Session):
    def __init__(self, template: ChatTemplate, budget: Budget, on_turn: Callable[[Turn], None]) -> None:
        super().__init__(NO_TOKENS, template, budget, "", on_turn)
        self.begin: Callable[[str], Moves[None]] | None = None
        """Starts the expert on the agent's first prompt."""
        self.gave_up = ""
        self._moves: Moves[None] | None = None
        self._move: Move | None = None

    def limits(self) -> Limits:
        return Limits(lambda: self.turns_left + 1, self._is_short_enough)

    async def _sample(self, turn: Turn, prompt: "array[int]", sampling: Sampling) -> None:
        try:
            self._move = self._next_move(turn)
            tokens = self.template.reply(self._move.reply)
            if len(tokens) > self.budget.turn_tokens:
                limit = self.budget.turn_tokens
                raise CannotDemonstrate(f"a reply would be longer than agent.max_turn_tokens = {limit}")
        except CannotDemonstrate as error:
            self.gave_up = str(error)
            raise self.limit(Ending.TURN_LIMIT) from None
        if len(prompt) + len(tokens) > self.budget.context - _TURN_MARGIN:
            raise self.limit(Ending.CONTEXT_LIMIT)
        turn.completion_ids.extend(tokens)
        turn.logprobs.extend([0.0] * len(tokens))
        turn.versions.extend([0] * len(tokens))
        turn.finish = "stop"

    def _next_move(self, turn: Turn) -> Move:
        said = "\n".join(message.content for message in turn.messages if message.role != "system")
        if self._moves is None:
            assert self.begin
            self._moves = self.begin(said)
            return next(self._moves)
        if not any(message.role == "tool" for message in turn.messages):
            raise CannotDemonstrate("a tool call does not survive the model's tool format")
        try:
            return self._moves.send(said)
        except StopIteration:
            raise CannotDemonstrate("the agent went on after the last step") from None

    def _keep(self, turn: Turn, chain: SegmentBuilder) -> None:
        if self.transcript and self._move and not self._move.learnt:
            self.transcript.mark_flawed()
        super()._keep(turn, chain)

    def _is_short_enough(self, reply: ChatMessage) -> bool:
        return len(self.template.reply(reply)) <= self.budget.turn_tokens


@dataclass
class GoldPlayer(EpisodeRunner):
    """Plays one episode."""

    _rollout: int = 0

    async def play(self, group: Group, rollout: int, temperature: float) -> None:
        self._rollout = rollout
        await super().play(group, rollout, temperature)

    def _session(self, episode: Episode, temperature: float) -> Session:
        usual = super()._session(episode, temperature)
        return _GoldSession(self.template, usual.budget, usual._on_turn)

    async def _graded(self, episode: Episode, task: Task, session: Session) -> Verdict:
        assert isinstance(session, _GoldSession)
        fixes, check = await self._studied(task)
        tools = toolset_of(self.recipe.agent.name)
        random = Random(f"{self.recipe.train.seed}/{task.id}/{self._rollout}")

        def begin(prompt: str) -> Moves[None]:
            return Expert(tools, session.limits(), prompt, check, random).moves(fixes)

        session.begin = begin
        verdict = await super()._graded(episode, task, session)
        if episode.ending == Ending.FINISHED and verdict.reward == 1:
            return verdict
        episode.error = session.gave_up or _why_not(episode.ending, self.recipe)
        return replace(verdict, flags=(*verdict.flags, GAVE_UP))

    async def _studied(self, task: Task) -> tuple[list[Fix], Check | None]:
        """What the gold patch changes, and a check that passes with it. An issue's example is often only a fragment."""
        gold = (await self.grader.reference(task)).gold
        async with self.grader.runtime.open(task) as sandbox:
            originals = await sandbox.contents([change.path for change in gold])
            await sandbox.apply(gold)
            check = None
            for candidate in checks_of(task):
                if not (await sandbox.run(candidate.command, _CHECK_SECONDS)).exit_code:
                    check = candidate
                    break
        pairs = zip(originals, gold, strict=True)
        fixes = [Fix(old, new) for old, new in pairs if (old.data, bool(old.mode)) != (new.data, bool(new.mode))]
        return fixes, check


def _why_not(ending: Ending | None, recipe: Recipe) -> str:
    causes: dict[Ending | None, str] = {
        Ending.TURN_LIMIT: f"it would take more than agent.max_turns = {recipe.agent.max_turns}",
        Ending.CONTEXT_LIMIT: f"it would not fit into model.context = {recipe.model.context}",
        Ending.TIME_LIMIT: f"it took longer than agent.timeout = {recipe.agent.timeout:g}",
        Ending.AGENT_ERROR: "the agent failed",
    }
    return causes.get(ending, "the edits did not pass its tests")
