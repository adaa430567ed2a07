"""Getting the subject ready to play: the embedded engine for weights, a client for an endpoint, or the expert."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.agents.attempt import Agent, uses_tools
from appliance.agents.builtin_tools import TOOLS
from appliance.agents.programs.agent import Runner
from appliance.errors import EngineError, InfraError
from appliance.evaluation.target import EvalTarget
from appliance.gateway.clients.openai import OpenAIClient
from appliance.gateway.clients.openai_wire import encode_json
from appliance.gateway.clients.sglang import SGLangClient
from appliance.gateway.endpoint.session import NO_TOKENS, EndpointSession
from appliance.gateway.messages import Json
from appliance.gateway.session import Budget, Session
from appliance.gateway.tokens.template import ChatTemplate
from appliance.grading.grader import Grader
from appliance.gym.demonstrations.expert.policy import GoldPlayer
from appliance.machine.detect import this_machine
from appliance.recipe.schema import Recipe, TrainConfig
from appliance.records import Ending, Episode, Task, Turn, Verdict
from appliance.rollout.episode import EpisodeRunner
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.trainers.embedded.backend import embedded_plan
from appliance.trainers.embedded.environment import trainer_python
from appliance.trainers.export import export_checkpoint
from appliance.trainers.process import running_trainer
from appliance.utils.files import remove_tree
from appliance.utils.progress import Progress

_CONVERSATION_FORMAT = 1


@dataclass(frozen=True)
class Served:
    player: Callable[[type[Agent] | Runner, Grader], EpisodeRunner]
    """Makes one for each episode, which so has a clock of its own."""
    failure: Callable[[], Coroutine[None, None, None]]
    """Raises once no further episode can work."""


async def served_weights(
    recipe: Recipe, subject: EvalTarget, folder: RunFolder, store: Writer, stack: AsyncExitStack, progress: Progress
) -> Served:
    model = subject.weights or await _exported(subject, folder, stack, progress)
    template = await _template(recipe, model)
    # With the same seed, the samples after an interruption could repeat those before it.
    seed = (recipe.train.seed + store.db.execute("SELECT count(*) FROM episodes").fetchone()[0]) % 2**32
    plan = embedded_plan(
        recipe.model_copy(update={"train": TrainConfig(trainer="embedded", seed=seed)}), this_machine()
    )
    await asyncio.to_thread(trainer_python, plan.cuda, progress)
    progress("Loading the model")
    link = await stack.enter_async_context(running_trainer(replace(plan, serve_only=True), model, folder))

    def ours(error: InfraError) -> InfraError:
        return InfraError(
            f"The engine failed. {error.cause}",
            f"See {folder.log('trainer')}. The same command plays what is missing. "
            "If the model is too large, serve it with SGLang and use --endpoint.",
        )

    async def failure() -> None:
        try:
            await link.failure()
        except InfraError as error:
            raise ours(error) from None

    try:
        hello = await link.hello()
    except InfraError as error:
        raise ours(error) from None
    engine = SGLangClient(hello.engine)
    stack.push_async_callback(engine.close)
    engine.now_serving(subject.step, hello.label)
    return Served(lambda agent, grader: EpisodeRunner(recipe, agent, grader, engine, template, store), failure)


async def served_endpoint(
    recipe: Recipe, subject: EvalTarget, key: str, folder: RunFolder, store: Writer, stack: AsyncExitStack
) -> Served:
    endpoint = OpenAIClient(subject.url, subject.label, key)
    stack.push_async_callback(endpoint.close)
    # What `command` runs may have no use for tools.
    tools = TOOLS[-1:] if uses_tools(recipe.agent.name) and recipe.agent.name != "command" else ()
    await endpoint.probe(tools, recipe.eval.temperature)
    (conversations := folder.path / "conversations").mkdir(exist_ok=True)

    def player(agent: type[Agent] | Runner, grader: Grader) -> EpisodeRunner:
        made = _EndpointPlayer(recipe, agent, grader, NO_TOKENS, NO_TOKENS, store)
        made.endpoint, made.conversations = endpoint, conversations
        return made

    async def failure() -> None:
        raise await asyncio.shield(endpoint.refusal)

    return Served(player, failure)


async def served_gold(recipe: Recipe, subject: EvalTarget, store: Writer) -> Served:
    assert subject.weights
    template = await _template(recipe, subject.weights)

    async def never() -> None:
        await asyncio.Event().wait()

    return Served(lambda agent, grader: GoldPlayer(recipe, agent, grader, NO_TOKENS, template, store), never)


async def _template(recipe: Recipe, model: Path) -> ChatTemplate:
    template = await asyncio.to_thread(ChatTemplate, model, recipe.model.tool_format, recipe.model.thinking)
    if uses_tools(recipe.agent.name):
        await asyncio.to_thread(template.prove_tools)
    return template


async def _exported(subject: EvalTarget, folder: RunFolder, stack: AsyncExitStack, progress: Progress) -> Path:
    assert subject.run
    remove_tree(model := folder.path / "model")
    stack.callback(remove_tree, model)
    await asyncio.to_thread(export_checkpoint, subject.run, subject.step, model, progress)
    return model


class _EndpointPlayer(EpisodeRunner):
    endpoint: OpenAIClient
    conversations: Path

    def _session(self, episode: Episode, temperature: float) -> Session:
        def keep(turn: Turn) -> None:
            episode.turns.append(turn)
            self.store.add_turn(episode, turn)

        def record(turn: Json) -> None:
            with (self.conversations / f"{episode.id}.jsonl").open("ab") as file:
                file.write(encode_json({"format": _CONVERSATION_FORMAT} | turn) + b"\n")

        settings = self.recipe.agent
        budget = Budget(self.recipe.model.context, settings.max_turns, settings.max_turn_tokens, temperature)
        return EndpointSession(self.endpoint, budget, keep, record)

    async def _graded(self, episode: Episode, task: Task, session: Session) -> Verdict:
        assert isinstance(session, EndpointSession)
        verdict = await super()._graded(episode, task, session)
        if episode.ending == Ending.TIME_LIMIT and session.unanswered_seconds > self.recipe.agent.timeout / 2:
            raise EngineError(
                "Most of the episode's time went on requests that the endpoint did not answer.",
                "Check the server. If it is only slow, raise agent.timeout or lower train.concurrency.",
            )
        return verdict
