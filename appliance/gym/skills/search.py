"""Searches for a skill with gepa, whose measure is our own episodes and grader.

gepa is seeded, and every episode and reflection is kept. So a second search replays the first at no cost, and goes on.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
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

_SKILL, _MINIBATCH, _REPLY_TOKENS = "skill", 3, 8192
_REFLECTION = """A coding agent fixes bugs in one repository. It is given this advice with every task:
```
<curr_param>
```

Here are some of its attempts, and how the hidden tests judged them:

<side_info>

Write better advice, in Markdown and in at most 400 words. Keep what helped. Add what would have prevented these \
failures and will carry over to other bugs: how the code is laid out, its conventions, how to find a cause and how to \
check a fix. Leave out the fixes to these very bugs.

Answer with the advice alone, between two lines of three backticks."""


@dataclass(frozen=True)
class Reflector:
    url: str
    model: str
    key: str = field(repr=False)

    async def answer(self, request: str | None) -> str:
        """Without a request, it only checks that the model answers."""
        endpoint = OpenAIClient(self.url, self.model, self.key)
        try:
            if request is None:
                await endpoint.probe((), 1.0)
                return ""
            return await endpoint.text(request, _REPLY_TOKENS)
        except BadRequest as error:
            raise UserError(str(error), "Give another --reflection-model.") from None
        finally:
            await endpoint.close()


@dataclass(frozen=True)
class Found:
    advice: str
    episodes: int
    reflections: int
    scores: list[float]
    """Of each skill that was kept, on the validation tasks. The first is that of the start."""


class _Halt(BaseException):
    """gepa swallows a reflection's `Exception`, and would spend the whole budget without one."""


@dataclass
class Search:
    folder: Path
    play: Callable[[str, Sequence[Task], str], EvalResult]
    """Given a skill file or none, tasks and a name, it plays one episode of each task, unless it has done so."""
    reflector: Reflector
    wait_for: Callable[[Coroutine[None, None, str]], str]
    tell: Callable[[str], None]
    episodes: int = 0
    reflections: int = 0
    propose_new_texts = None
    """Without this, gepa never asks the reflection model, and does not say so."""

    def run(self, start: str, tasks: Sequence[Task], validation: int, budget: int, seed: int) -> Found:
        order = Random(seed).sample(tasks, len(tasks))
        checked, practised = order[: min(validation, len(order) // 2)], order[min(validation, len(order) // 2) :]
        # gepa looks at its own budget only between rounds, so ours leaves room for the dearest round.
        dearest = 2 * _MINIBATCH + len(checked)
        if not checked:
            raise UserError("A search needs at least two training tasks.", "Give it more.")
        if budget < len(checked) + dearest:
            cause = f"--budget {budget} does not allow one round, with {len(checked)} validation tasks."
            raise UserError(cause, f"Raise it to {len(checked) + dearest} at the least, or lower --validation.")
        self._budget = budget
        adapter: Any = self
        stop: Any = lambda _: self.episodes + dearest > budget  # noqa: E731
        try:
            found: Any = optimize(
                {_SKILL: start},
                practised,
                checked,
                adapter,
                reflection_lm=self._reflect,
                reflection_minibatch_size=_MINIBATCH,
                reflection_prompt_template=_REFLECTION,
                stop_callbacks=stop,
                logger=self,
                seed=seed,
            )
        except _Halt as halt:
            raise halt.args[0] from None
        return Found(found.best_candidate[_SKILL], self.episodes, self.reflections, found.val_aggregate_scores)

    def file_of(self, advice: str) -> str:
        if not advice:
            return ""
        if not (path := self.folder / f"{digest(advice)}.md").exists():
            write_atomically(path, skill_text("candidate", "Tried in a search.", advice))
        return str(path)

    def evaluate(
        self, batch: list[Task], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[tuple[Task, ScoredEpisode | None], None]:
        tasks = list(dict.fromkeys(batch))
        name = f"{self.episodes:06d}-{digest((candidate, [task.id for task in tasks]))}"
        result = self.play(self.file_of(candidate[_SKILL]), tasks, name)
        refuse_unscored(result)
        self.episodes += len(tasks)
        self.tell(f"{self.episodes}/{self._budget} episodes. The last {result.episodes} solved {result.solved}.")
        played = [(task, next(iter(episodes_of(result, task.id)), None)) for task in batch]
        # A task that admission has set aside has nothing to teach, whatever the skill.
        return EvaluationBatch([None] * len(batch), [each.reward if each else 1.0 for _, each in played], played)

    def make_reflective_dataset(
        self,
        candidate: dict[str, str],
        batch: EvaluationBatch[tuple[Task, ScoredEpisode | None], None],
        parts: list[str],
    ) -> Mapping[str, list[dict[str, str]]]:
        return {_SKILL: [_record(task, played) for task, played in batch.trajectories or () if played]}

    def log(self, message: str) -> None:
        """gepa's own account of the search."""
        with (self.folder / "gepa.log").open("a", errors="replace") as file:
            print(message, file=file)

    def _reflect(self, prompt: str | list[dict[str, Any]]) -> str:
        self.reflections += 1
        self.tell(f"Asking {self.reflector.model} for a better skill.")
        try:
            if not (path := self.folder / f"reflection-{self.reflections}-{digest(prompt)}.md").exists():
                write_atomically(path, self.wait_for(self.reflector.answer(str(prompt))))
            return path.read_text(encoding="utf-8")
        except Exception as error:
            raise _Halt(error) from None


def refuse_unscored(result: EvalResult) -> None:
    if result.unscored:
        task, cause = next(iter(result.errors.items()))
        raise InfraError(f"{task} got no score: {cause}", "The same command goes on from here.")


def _record(task: Task, played: ScoredEpisode) -> dict[str, str]:
    messages = played.conversations[0]["messages"] if played.conversations else []
    first = next((place for place, each in enumerate(messages) if each["role"] == "assistant"), 0)
    lines = []
    for message in messages[first:]:
        calls = [
            f"{each['function']['name']}({each['function']['arguments']})" for each in message.get("tool_calls", ())
        ]
        lines.append(printable(f"{message['role']}: {' '.join(filter(None, [message['content'], *calls]))}", 800))
    verdict = "Solved." if played.reward == 1 else f"Not solved. The episode ended as {played.ending}."
    return {
        "Problem": printable(task.problem, 2000),
        "What the agent did": printable("\n".join(lines), 6000),
        "Its patch": printable(played.body.patch, 2000) or "None.",
        "Feedback": verdict if played.reward == 1 else f"{verdict}\n{printable(played.body.test_output, 2000)}",
    }
