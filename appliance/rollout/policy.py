"""The policy: whatever answers an agent in an episode, such as an inference engine or an endpoint."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from appliance.gateway.clients.engine import EngineClient
from appliance.gateway.session import Budget, Session
from appliance.gateway.tokens.session import EngineSession
from appliance.gateway.tokens.template import ChatTemplate
from appliance.grading.grader import Grader
from appliance.recipe.agent_traits import agent_traits
from appliance.recipe.schema import Recipe
from appliance.records import Task, Turn


@dataclass(frozen=True)
class EpisodeStart:
    """What a policy is told of an episode that begins."""

    id: int
    task: Task
    rollout: int
    """The episode's place in its group."""
    budget: Budget
    on_turn: Callable[[Turn], None]
    grader: Grader


class Policy(ABC):
    """The model that plays episodes."""

    @abstractmethod
    def new_session(self, episode: EpisodeStart) -> Session: ...

    async def watch(self) -> None:
        """Wait for as long as episodes can work, and then raise the cause."""
        await asyncio.Event().wait()


class EnginePolicy(Policy):
    """A model behind an inference engine. Its episodes are token-exact, so they can be trained on."""

    def __init__(self, engine: EngineClient, template: ChatTemplate) -> None:
        self._engine = engine
        self._template = template

    def new_session(self, episode: EpisodeStart) -> Session:
        return EngineSession(self._engine, self._template, episode.budget, str(episode.id), episode.on_turn)


def load_template(recipe: Recipe, model: Path) -> ChatTemplate:
    """Load the model's chat template, and check that it carries tool calls if the agent makes them. This blocks."""
    template = ChatTemplate(model, recipe.model.tool_format, recipe.model.thinking)
    if agent_traits(recipe.agent.name).offers_tools:
        template.check_tool_calls()
    return template
