"""One episode, from a fresh sandbox to a stored reward.

A failure of the machine has no reward, and is tried again. Whatever the policy causes is graded like anything else.
"""

import asyncio
import traceback
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from appliance.agents.attempt import Agent, Attempt
from appliance.agents.programs.agent import ProgramKilled, Runner
from appliance.agents.skill import read_skill, with_skill
from appliance.errors import ApplianceError, Interrupted, SandboxError, first_cause
from appliance.gateway.chat import Chat
from appliance.gateway.clients.sglang import SGLangClient
from appliance.gateway.session import Budget, LimitReached, Session
from appliance.gateway.tokens.template import ChatTemplate
from appliance.gateway.transcript import Transcript
from appliance.grading.grader import Grader, note_left_out
from appliance.recipe.schema import Recipe
from appliance.records import Ending, Episode, Group, Task, Turn, Verdict
from appliance.rollout.sandbox_pool import SandboxPool
from appliance.sandbox.client import Sandbox, on_open
from appliance.sandbox.runtime import kernel_kills
from appliance.store.writer import Writer
from appliance.utils.clock import Clock

_TRIES = 3


@dataclass
class RunningEpisode:
    """An episode as an operator sees it, while it lasts."""

    task: asyncio.Task[object]
    session: Session
    sandbox: Sandbox | None = None
    cancelled: bool = False
    kills_itself: bool = False

    def cancel(self) -> None:
        """Ends this episode alone. Its group goes on without it."""
        if not self.cancelled:
            self.cancelled = self.task.cancel()


@dataclass
class EpisodeRunner:
    recipe: Recipe
    agent: type[Agent] | Runner
    grader: Grader
    engine: SGLangClient
    template: ChatTemplate
    store: Writer
    running: dict[int, RunningEpisode] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    transcripts: Path | None = None
    """A folder for the conversations of graded episodes."""

    def __post_init__(self) -> None:
        self._skill = read_skill(self.recipe.agent.skill)
        runtime = self.agent.runtime if isinstance(self.agent, Runner) else self.grader.runtime
        self.stock = SandboxPool(runtime, most=-(-self.recipe.train.concurrency // 4))

    async def play(self, group: Group, rollout: int, temperature: float) -> None:
        """Fill one place of `group`. Each try is an episode of its own."""
        failures, kills, out_of_memory = 0, 0, kernel_kills()
        while failures < _TRIES:
            await asyncio.sleep(0.5 * failures)
            await self.clock.going()
            episode = Episode(self.store.begin_episode(group, rollout))
            group.episodes.append(episode)
            verdict, running = None, self._begin(episode, temperature)
            # What is killed on every try, with memory to spare, does it to itself.
            running.kills_itself = kills == _TRIES - 1 and kernel_kills() == out_of_memory
            try:
                with self.grader.guard():
                    graded = await self._graded(episode, group.task, running.session)
                if self.transcripts and running.session.transcript:
                    running.session.transcript.write(self.transcripts / f"{episode.id}.json")
                verdict, episode.reward, episode.flags = graded, graded.reward, graded.flags
                return
            except asyncio.CancelledError:
                episode.ending = Ending.CANCELLED
                if running.cancelled and not running.task.uncancel():
                    return
                raise
            except Interrupted as error:
                episode.ending, episode.error = Ending.CANCELLED, str(error)
            except (ApplianceError, OSError) as error:
                episode.ending = Ending.INFRA_ERROR
                episode.error_class, episode.error = type(error).__name__, str(error)
            except _NeverBegan:
                episode.ending = Ending.INFRA_ERROR
            finally:
                del self.running[episode.id]
                self.store.end_episode(episode, verdict)
            failures += episode.ending == Ending.INFRA_ERROR
            kills += episode.error_class == Killed.__name__

    def _begin(self, episode: Episode, temperature: float) -> RunningEpisode:
        task = asyncio.current_task()
        assert task
        running = self.running[episode.id] = RunningEpisode(task, self._session(episode, temperature))
        running.session.clock = self.clock
        running.session.on_first_prompt = partial(self.store.add_prompt, episode.id)
        running.session.transcript = Transcript() if self.transcripts else None
        # By id: the task holds this callback, and a cycle would keep the turns until the next full collection.
        on_open.set(partial(self._opened, episode.id))
        return running

    def _opened(self, episode: int, sandbox: Sandbox) -> None:
        if running := self.running.get(episode):
            running.sandbox = sandbox

    async def _graded(self, episode: Episode, task: Task, session: Session) -> Verdict:
        told = replace(task, problem=with_skill(task.problem, self._skill))
        async with self.stock.open(task) as sandbox:
            await sandbox.watch_signals()
            self.store.episode_phase(episode, "acting")
            try:
                if isinstance(self.agent, Runner):
                    episode.ending = await _run_program(self.agent, episode, told, session, sandbox)
                else:
                    episode.ending = await self._act(self.agent, episode, told, session, sandbox)
            except (ApplianceError, _NeverBegan):
                if not session.abandoned:
                    raise
            _refuse_if_disturbed(
                episode, session, sandbox.killed_from_outside and not self.running[episode.id].kills_itself
            )
            self.store.episode_phase(episode, "grading")
            try:
                work = await self.grader.capture(task, sandbox)
            except OSError as error:
                return Verdict(0.0, ("changes_unreadable", *session.flags), output=str(error))
        verdict = note_left_out(await self.grader.grade(task, work.changes), work.left_out)
        return replace(verdict, flags=(*verdict.flags, *session.flags))

    def _session(self, episode: Episode, temperature: float) -> Session:
        def keep(turn: Turn) -> None:
            episode.turns.append(turn)
            self.store.add_turn(episode, turn)

        settings = self.recipe.agent
        budget = Budget(self.recipe.model.context, settings.max_turns, settings.max_turn_tokens, temperature)
        return Session(self.engine, self.template, budget, str(episode.id), keep)

    async def _act(
        self, agent: type[Agent], episode: Episode, task: Task, session: Session, sandbox: Sandbox
    ) -> Ending:
        attempt = Attempt(task.problem, task.function, task.visible_test_command, Chat(session), sandbox)
        try:
            async with self.clock.timeout(self.recipe.agent.timeout) as limit_in_time:
                await agent().run(attempt)
        except LimitReached as limit:
            return limit.ending
        except (Exception, BaseExceptionGroup, SystemExit) as error:
            if limit_in_time.expired():
                return Ending.TIME_LIMIT
            cause = first_cause(error)
            if isinstance(cause, LimitReached):
                return cause.ending
            if isinstance(cause, ApplianceError):
                raise cause from None
            episode.error_class, episode.error = type(cause).__name__, "".join(traceback.format_exception(cause))
            if not episode.turns:
                raise _NeverBegan from error
            return Ending.AGENT_ERROR
        return Ending.CONTEXT_LIMIT if episode.turns and episode.turns[-1].finish == "context" else Ending.FINISHED


async def _run_program(runner: Runner, episode: Episode, task: Task, session: Session, sandbox: Sandbox) -> Ending:
    try:
        await runner.run(task.problem, session, sandbox)
    except TimeoutError:
        return Ending.TIME_LIMIT
    except ProgramKilled as error:
        episode.error_class, episode.error = type(error).__name__, str(error)
        return Ending.AGENT_ERROR
    return session.ending or Ending.FINISHED


def _refuse_if_disturbed(episode: Episode, session: Session, killed: bool) -> None:
    if session.abandoned and not session.ending and episode.ending != Ending.TIME_LIMIT:
        raise Interrupted("The agent stopped waiting for the model during a pause.")
    # An agent may have caught the engine's error, and ended as if the model had nothing to say.
    if session.failure:
        raise session.failure
    if killed:
        raise Killed("A process of the agent was killed from outside. The kernel does this when memory runs out.")


class Killed(SandboxError):
    pass


class _NeverBegan(Exception):
    """The agent crashed before the model had said anything, so the policy is not to blame."""


def group_failure(group: Group) -> str:
    """Why no episode of `group` worked, or nothing if one did, or if all were cancelled."""
    if any(episode.turns and episode.ending != Ending.AGENT_ERROR for episode in group.scored):
        return ""
    if not (last := next((each for each in group.episodes[::-1] if each.ending != Ending.CANCELLED), None)):
        return ""
    if last.error:
        # Of a traceback, the last line says what happened.
        return last.error.strip().splitlines()[-1] if last.error.startswith("Traceback") else last.error
    if last.ending == Ending.CONTEXT_LIMIT:
        return "The first prompt does not fit into the context.\nFix: Raise model.context."
    if last.ending == Ending.TIME_LIMIT:
        return "The time ran out before the model's first reply.\nFix: Raise agent.timeout."
    return "The agent never asked the model for a reply."
