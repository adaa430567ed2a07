"""`gym skill`: a search on the training tasks, and then the held-out scores with and without what it found."""

import re
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from appliance.agents.skill import SKILL_FILE, read_skill, skill_text
from appliance.errors import UserError
from appliance.evaluation.compare import Comparison, compare_scores, load_scores
from appliance.evaluation.conditions import MODEL, score_conditions
from appliance.evaluation.evaluator import Evaluation
from appliance.evaluation.migration import older_conditions
from appliance.evaluation.results import EvalResult
from appliance.evaluation.target import EvalTarget
from appliance.evaluation.task_digests import task_digests
from appliance.gym.skills.search import Reflector, Search, refuse_unscored
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.store.resumable import ResumableFolder
from appliance.tasks.held_out import repeated_tasks
from appliance.tasks.splits import evaluation_tasks, task_sets
from appliance.utils.files import read_bytes, write_atomically
from appliance.utils.hashing import digest
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_NAME = r"[a-z0-9]+(-[a-z0-9]+)*"


@dataclass(frozen=True)
class Skill:
    file: str | None
    """None if nothing did better than the start."""
    episodes: int
    reflections: int
    validation_scores: list[float]
    held_out: Comparison | None
    """A is without the skill, and B is with it."""
    folder: str


@dataclass
class SkillJob:
    recipe: Recipe
    subject: EvalTarget
    key: str = field(repr=False)
    reflector: Reflector
    wait_for: Callable[[Coroutine[None, None, Any]], Any]
    progress: Progress
    tell: Callable[[str], None]

    def run(self, out: Path, budget: int, validation: int) -> Skill:
        recipe, start = self.recipe, read_skill(self.recipe.agent.skill)
        train, (held_out, _) = task_sets(recipe).train, evaluation_tasks(recipe)
        if shared := {task.id for task in train} & {task.id for task in held_out}:
            raise UserError(f"{min(shared)} is both searched on and held out.", "Set eval.split or tasks.held_out.")
        held_out = self._without_repeats(train, held_out)
        folder = self._folder(train, validation)
        _refuse_unfit(out)
        self.wait_for(self.reflector.answer(None))

        def play(skill: str, tasks: Sequence[Task], name: str) -> EvalResult:
            quiet = Evaluation(
                _with(recipe, skill, 1), self.subject, tasks, self.progress, lambda _: None, self.key, folder
            )
            result: EvalResult = self.wait_for(quiet.run(name, []))
            return result

        with ResumableFolder(folder, "The same search").claim(wait_seconds=1):
            search = Search(folder, play, self.reflector, self.wait_for, self.tell)
            found = search.run(start, train, validation, budget, recipe.train.seed)
            facts = (found.episodes, found.reflections, found.scores)
            if found.advice in (start, ""):
                return Skill(None, *facts, None, str(folder))
            scored = [self._scored(skill, held_out) for skill in ("", search.file_of(found.advice))]
            _refuse_unfit(out)
            out.mkdir(parents=True, exist_ok=True)
            text = skill_text(out.name, _description(train, self.reflector), found.advice)
            (folder / f"wrote-{digest(text.encode())}").touch()
            write_atomically(out / SKILL_FILE, text)
            return Skill(str(out / SKILL_FILE), *facts, compare_scores(*load_scores(*scored)), str(folder))

    def _without_repeats(self, train: Sequence[Task], held_out: Sequence[Task]) -> list[Task]:
        repeated = {each.task for each in repeated_tasks(train, (), held_out)}
        if len(repeated) == len(held_out):
            raise UserError("Every held-out task repeats one that is searched on.", "Set eval.source to other tasks.")
        if repeated:
            self.tell(f"Note: {len(repeated)} held-out tasks repeat one that is searched on, and are not scored.")
        return [task for task in held_out if task.id not in repeated]

    def _folder(self, train: Sequence[Task], validation: int) -> Path:
        """The same search has the same folder, also if an older release began it."""
        recipe = _with(self.recipe, self.recipe.agent.skill, 1)
        today = score_conditions(recipe, task_digests(train)) | {MODEL: self.subject.identity}
        folder, older = (
            home() / "skills" / digest((conditions, self.reflector, validation, recipe.train.seed))
            for conditions in (today, older_conditions(today, recipe, self.subject, train))
        )
        return older if older.exists() else folder

    def _scored(self, skill: str, tasks: Sequence[Task]) -> str:
        recipe = _with(self.recipe, skill, self.recipe.eval.samples)
        result: EvalResult = self.wait_for(
            Evaluation(recipe, self.subject, tasks, self.progress, self.tell, self.key).run(None, [])
        )
        refuse_unscored(result)
        return result.folder


def _with(recipe: Recipe, skill: str, samples: int) -> Recipe:
    agent, settings = (
        recipe.agent.model_copy(update={"skill": skill}),
        recipe.eval.model_copy(update={"samples": samples}),
    )
    return recipe.model_copy(update={"agent": agent, "eval": settings})


def _refuse_unfit(out: Path) -> None:
    if not re.fullmatch(_NAME, out.name) or len(out.name) > 64 or out.is_file():
        raise UserError(
            f"--out {out} will not do as a skill's folder, whose name is the skill's.",
            "Use small letters, digits and hyphens, as in .agents/skills/fixing-bugs.",
        )
    if not (out / SKILL_FILE).exists():
        return
    if not any((home() / "skills").glob(f"*/wrote-{digest(read_bytes(out / SKILL_FILE, 'skill file', 1))}")):
        raise UserError(f"{out / SKILL_FILE} exists already.", "Give another --out. Nothing of yours is overwritten.")


def _description(tasks: Sequence[Task], reflector: Reflector) -> str:
    repos = {task.repo for task in tasks}
    where = repos.pop()[:200] if len(repos) == 1 else ""
    return (
        f"How to find and fix bugs in {where or 'this repository'}. Use it when asked to debug or fix its code. "
        f"Written by the model {reflector.model[:200]}."
    )
