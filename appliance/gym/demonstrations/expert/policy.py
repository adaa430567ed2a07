"""Plays an episode with the expert in the engine's place. The agent, the gateway and the budget are a run's own."""

import asyncio
from array import array
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from appliance.evaluation.target import EvalTarget, PolicyContext, files_digest
from appliance.gateway.clients.engine import TOTAL_MARGIN, Sampling
from appliance.gateway.messages import ChatMessage
from appliance.gateway.session import SegmentBuilder, Session
from appliance.gateway.tokens.session import TokenSession
from appliance.gateway.tokens.template import ChatTemplate
from appliance.grading.grader import Grader
from appliance.gym.demonstrations.expert.expert import Check, Expert, Fix, Limits, checks_of
from appliance.gym.demonstrations.expert.knowledge import CannotDemonstrate, Move, Moves
from appliance.gym.demonstrations.expert.toolsets import toolset_of
from appliance.recipe.schema import Recipe
from appliance.records import Ending, Episode, Task, Turn, Verdict
from appliance.rollout.policy import EpisodeStart, Policy, load_template
from appliance.trainers.model.download import model_folder
from appliance.utils.hashing import digest
from appliance.utils.progress import Progress

GAVE_UP = "not_demonstrated"
"""The flag of an episode that the expert could not finish. Its error says why."""
_CHECK_SECONDS = 60


@dataclass(frozen=True)
class _GoldTarget(EvalTarget):
    """The expert as the thing that is evaluated. Of `weights` it uses only the tokenizer and the chat template."""

    async def start_policy(self, context: PolicyContext) -> Policy:
        assert self.weights
        template = await asyncio.to_thread(load_template, context.recipe, self.weights)
        return GoldPolicy(context.recipe, template)


def gold_target(recipe: Recipe, progress: Progress) -> EvalTarget:
    """The target whose episodes demonstrate each task's gold patch."""
    toolset_of(recipe.agent.name)
    folder = model_folder(recipe.model, progress, weights=False)
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    tokenizer = files_digest(folder.glob("tokenizer*"))
    return _GoldTarget("gold", digest((code, tokenizer, recipe.train.seed)), folder)


class GoldPolicy(Policy):
    """A scripted expert in the model's place. It knows the gold patch, and makes it with the agent's own tools."""

    def __init__(self, recipe: Recipe, template: ChatTemplate) -> None:
        self._recipe = recipe
        self._template = template

    def new_session(self, episode: EpisodeStart) -> Session:
        return _GoldSession(self._recipe, self._template, episode)


class _GoldSession(TokenSession):
    """One episode of the expert. Its replies are tokenized as if the model had sampled them."""

    def __init__(self, recipe: Recipe, template: ChatTemplate, episode: EpisodeStart) -> None:
        super().__init__(template, episode.budget, episode.on_turn)
        self._recipe = recipe
        self._episode = episode
        self._fixes: list[Fix] = []
        self._check: Check | None = None
        self._gave_up = ""
        self._moves: Moves[None] | None = None
        self._move: Move | None = None

    async def prepare(self) -> None:
        self._fixes, self._check = await _study(self._episode.task, self._episode.grader)

    def review(self, episode: Episode, verdict: Verdict) -> Verdict:
        if episode.ending == Ending.FINISHED and verdict.reward == 1:
            return verdict
        episode.error = self._gave_up or _why_not(episode.ending, self._recipe)
        return replace(verdict, flags=(*verdict.flags, GAVE_UP))

    def _start_expert(self, prompt: str) -> Moves[None]:
        limits = Limits(lambda: self.turns_left + 1, self._is_short_enough)
        random = Random(f"{self._recipe.train.seed}/{self._episode.task.id}/{self._episode.rollout}")
        expert = Expert(toolset_of(self._recipe.agent.name), limits, prompt, self._check, random)
        return expert.moves(self._fixes)

    async def _sample(self, turn: Turn, prompt: "array[int]", sampling: Sampling) -> None:
        try:
            self._move = self._next_move(turn)
            tokens = self.template.reply(self._move.reply)
            if len(tokens) > self.budget.turn_tokens:
                limit = self.budget.turn_tokens
                raise CannotDemonstrate(f"a reply would be longer than agent.max_turn_tokens = {limit}")
        except CannotDemonstrate as error:
            self._gave_up = str(error)
            raise self.limit(Ending.TURN_LIMIT) from None
        if len(prompt) + len(tokens) > self.budget.context - TOTAL_MARGIN:
            raise self.limit(Ending.CONTEXT_LIMIT)
        turn.completion_ids.extend(tokens)
        turn.logprobs.extend([0.0] * len(tokens))
        turn.versions.extend([0] * len(tokens))
        turn.finish = "stop"

    def _next_move(self, turn: Turn) -> Move:
        said = "\n".join(message.content for message in turn.messages if message.role != "system")
        if self._moves is None:
            self._moves = self._start_expert(said)
            return next(self._moves)
        if not any(message.role == "tool" for message in turn.messages):
            raise CannotDemonstrate("a tool call does not survive the model's tool format")
        try:
            return self._moves.send(said)
        except StopIteration:
            raise CannotDemonstrate("the agent went on after the last step") from None

    def add_turn(self, turn: Turn, segment: SegmentBuilder) -> None:
        if self.transcript and self._move and not self._move.learnt:
            self.transcript.mark_flawed()
        super().add_turn(turn, segment)

    def _is_short_enough(self, reply: ChatMessage) -> bool:
        return len(self.template.reply(reply)) <= self.budget.turn_tokens


async def _study(task: Task, grader: Grader) -> tuple[list[Fix], Check | None]:
    """What the gold patch changes, and a check that passes with it. An issue's example is often only a fragment."""
    gold = (await grader.reference(task)).gold
    async with grader.runtime.open(task) as sandbox:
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
