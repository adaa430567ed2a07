"""Searches for a skill with gepa, which measures each candidate with our own episodes and grader.

gepa is seeded, and every episode and reflection is kept. So a second search replays the first at no cost, and goes on.
"""

from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch

from appliance.agents.skill import skill_text
from appliance.errors import InfraError, UserError
from appliance.evaluation.results import EvalResult
from appliance.evaluation.transcripts import ScoredEpisode, episodes_of
from appliance.gateway.clients.openai import OpenAIClient
from appliance.gateway.messages import BadRequest
from appliance.records import Task
from appliance.utils.files import write_atomically
from appliance.utils.hashing import digest
from appliance.utils.text import printable

_SKILL = "skill"
"""The name of the one text in each of gepa's candidates."""
_MINIBATCH_TASKS = 3
_REPLY_TOKENS = 8192
_REFLECTION_PROMPT = """A coding agent fixes bugs in one repository. It is given this advice with every task:
```
<curr_param>
```

Here are some of its attempts, and how the hidden tests judged them:

<side_info>

Write better advice, in Markdown and in at most 400 words. Keep what helped. Add what would have prevented these \
failures and will carry over to other bugs: how the code is laid out, its conventions, how to find a cause and how to \
check a fix. Leave out the fixes to these very bugs.

Answer with the advice alone, between two lines of three backticks."""

_Attempt = tuple[Task, ScoredEpisode | None]
"""A task and its episode. There is no episode if admission has set the task aside."""


@dataclass(frozen=True)
class Reflector:
    """The model that reads episodes and writes better advice.

    Its `repr` is hashed into the name of a search's folder, so the class and its fields must keep their names.
    """

    url: str
    model: str
    key: str = field(repr=False)

    async def probe(self) -> None:
        """Check that the model answers."""
        async with self._connect() as client:
            await client.probe((), 1.0)

    async def ask(self, prompt: str) -> str:
        async with self._connect() as client:
            return await client.text(prompt, _REPLY_TOKENS)

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[OpenAIClient]:
        client = OpenAIClient(self.url, self.model, self.key)
        try:
            yield client
        except BadRequest as error:
            raise UserError(str(error), "Give another --reflection-model.") from None
        finally:
            await client.close()


@dataclass(frozen=True)
class SkillSearchResult:
    """The best advice that a search found, and what the search cost."""

    advice: str
    episodes: int
    reflections: int
    scores: list[float]
    """The validation score of each skill that was kept. The first is that of the start."""


class _AbortSearch(BaseException):
    """Carries a reflection's error through gepa, which would swallow an `Exception` and spend the whole budget."""


@dataclass
class SkillSearch:
    """One search for a skill. It is also gepa's adapter and logger, which fixes the names of some of its members."""

    folder: Path
    play: Callable[[str, Sequence[Task], str], EvalResult]
    """Given a skill file or none, tasks and a name, it plays one episode of each task, unless it has done so."""
    reflector: Reflector
    wait_for: Callable[[Coroutine[None, None, str]], str]
    tell: Callable[[str], None]
    budget: int
    """How many episodes the search may play."""
    episodes: int = 0
    reflections: int = 0
    propose_new_texts = None
    """Without this attribute, gepa never asks the reflection model, and does not say so."""

    def run(self, start_advice: str, tasks: Sequence[Task], validation: int, seed: int) -> SkillSearchResult:
        """Improve on `start_advice`. Up to `validation` of the tasks, but no more than half, rank the skills."""
        shuffled = Random(seed).sample(tasks, len(tasks))
        validation_count = min(validation, len(shuffled) // 2)
        if not validation_count:
            raise UserError("A search needs at least two training tasks.", "Choose a task source that has more.")
        # gepa looks at its own budget only between rounds, so ours leaves room for the dearest round.
        round_episodes = 2 * _MINIBATCH_TASKS + validation_count
        min_budget = validation_count + round_episodes
        if self.budget < min_budget:
            raise UserError(
                f"--budget {self.budget} does not allow one round, with {validation_count} validation tasks.",
                f"Raise it to {min_budget} at the least, or lower --validation.",
            )

        def is_budget_spent(gepa_state: object) -> bool:
            return self.episodes + round_episodes > self.budget

        adapter: Any = self
        try:
            result: Any = optimize(
                seed_candidate={_SKILL: start_advice},
                trainset=shuffled[validation_count:],
                valset=shuffled[:validation_count],
                adapter=adapter,
                reflection_lm=self._reflect,
                reflection_minibatch_size=_MINIBATCH_TASKS,
                reflection_prompt_template=_REFLECTION_PROMPT,
                stop_callbacks=is_budget_spent,
                logger=self,
                seed=seed,
            )
        except _AbortSearch as abort:
            raise abort.args[0] from None
        return SkillSearchResult(
            advice=result.best_candidate[_SKILL],
            episodes=self.episodes,
            reflections=self.reflections,
            scores=result.val_aggregate_scores,
        )

    def write_skill_file(self, advice: str) -> str:
        """Write advice into the search's folder as a skill file, and return its path. Empty advice has none."""
        if not advice:
            return ""
        path = self.folder / f"{digest(advice)}.md"
        if not path.exists():
            write_atomically(path, skill_text("candidate", "Tried in a search.", advice))
        return str(path)

    def evaluate(
        self, batch: list[Task], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[_Attempt, None]:
        """Score a candidate for gepa, with one episode of each task."""
        tasks = list(dict.fromkeys(batch))
        name = f"{self.episodes:06d}-{digest((candidate, [task.id for task in tasks]))}"
        result = self.play(self.write_skill_file(candidate[_SKILL]), tasks, name)
        refuse_unscored(result)
        self.episodes += len(tasks)
        self.tell(f"{self.episodes}/{self.budget} episodes. The last {result.episodes} solved {result.solved}.")
        attempts = [(task, next(iter(episodes_of(result, task.id)), None)) for task in batch]
        # A task that admission has set aside has nothing to teach, whatever the skill.
        scores = [episode.reward if episode else 1.0 for _, episode in attempts]
        return EvaluationBatch(outputs=[None] * len(batch), scores=scores, trajectories=attempts)

    def make_reflective_dataset(
        self, candidate: dict[str, str], batch: EvaluationBatch[_Attempt, None], parts: list[str]
    ) -> Mapping[str, list[dict[str, str]]]:
        """Return what gepa shows the reflection model of a batch's episodes."""
        attempts = batch.trajectories or ()
        return {_SKILL: [_describe_episode(task, episode) for task, episode in attempts if episode]}

    def log(self, message: str) -> None:
        """Append a line of gepa's own account of the search to its log."""
        with (self.folder / "gepa.log").open("a", errors="replace") as file:
            print(message, file=file)

    def _reflect(self, prompt: str | list[dict[str, Any]]) -> str:
        """Return the reflection model's answer, from the search's folder if it has been given before."""
        self.reflections += 1
        self.tell(f"Asking {self.reflector.model} for a better skill.")
        path = self.folder / f"reflection-{self.reflections}-{digest(prompt)}.md"
        try:
            if not path.exists():
                write_atomically(path, self.wait_for(self.reflector.ask(str(prompt))))
            return path.read_text(encoding="utf-8")
        except Exception as error:
            raise _AbortSearch(error) from None


def refuse_unscored(result: EvalResult) -> None:
    """Raise `InfraError` if any episode of an evaluation got no score."""
    if result.unscored:
        task_id, cause = next(iter(result.errors.items()))
        raise InfraError(f"{task_id} got no score: {cause}", "The same command goes on from here.")


def _describe_episode(task: Task, episode: ScoredEpisode) -> dict[str, str]:
    if episode.reward == 1:
        feedback = "Solved."
    else:
        feedback = f"Not solved. The episode ended as {episode.ending}.\n{printable(episode.body.test_output, 2000)}"
    return {
        "Problem": printable(task.problem, 2000),
        "What the agent did": printable(_transcript_text(episode), 6000),
        "Its patch": printable(episode.body.patch, 2000) or "None.",
        "Feedback": feedback,
    }


def _transcript_text(episode: ScoredEpisode) -> str:
    """Return the episode's messages from the first reply on, each cut short."""
    messages = episode.conversations[0]["messages"] if episode.conversations else []
    first_reply = next((index for index, message in enumerate(messages) if message["role"] == "assistant"), 0)
    lines = []
    for message in messages[first_reply:]:
        parts = [message["content"]]
        for call in message.get("tool_calls", ()):
            parts.append(f"{call['function']['name']}({call['function']['arguments']})")
        lines.append(printable(f"{message['role']}: {' '.join(filter(None, parts))}", 800))
    return "\n".join(lines)
