"""`gym skill`: runs a search on the training tasks, and then scores the held-out ones with and without its skill."""

import re
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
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
from appliance.gym.skills.search import Reflector, SkillSearch, refuse_unscored
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.store.resumable import ResumableFolder
from appliance.tasks.held_out import repeated_tasks
from appliance.tasks.splits import evaluation_tasks, task_sets
from appliance.utils.files import read_bytes, write_atomically
from appliance.utils.hashing import digest
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_SKILL_NAME = r"[a-z0-9]+(-[a-z0-9]+)*"
_MAX_NAME_CHARACTERS = 64


@dataclass(frozen=True)
class SkillSummary:
    """The result of a skill search, as `gym skill --json` prints it."""

    file: str | None
    """The skill file that was written. It is None if nothing did better than the start."""
    episodes: int
    reflections: int
    validation_scores: list[float]
    held_out: Comparison | None
    """The held-out scores, in which A is without the skill, and B is with it."""
    folder: str


@dataclass
class SkillJob:
    """One `gym skill` command: the search, the held-out comparison, and the writing of the skill file."""

    recipe: Recipe
    target: EvalTarget
    key: str = field(repr=False)
    reflector: Reflector
    wait_for: Callable[[Coroutine[None, None, Any]], Any]
    """Runs a coroutine to its end. gepa is synchronous, so the job is too."""
    progress: Progress
    tell: Callable[[str], None]

    def run(self, out: Path, budget: int, validation: int) -> SkillSummary:
        """Search within `budget` episodes, ranking skills on `validation` tasks, and write the best into `out`."""
        start_advice = read_skill(self.recipe.agent.skill)
        train = task_sets(self.recipe).train
        held_out = self._held_out_tasks(train)
        folder = self._search_folder(train, validation)
        _check_out_folder(out)
        self.wait_for(self.reflector.probe())

        with ResumableFolder(folder, "The same search").claim(wait_seconds=1):
            search = SkillSearch(
                folder=folder,
                play=partial(self._play_for_search, folder),
                reflector=self.reflector,
                wait_for=self.wait_for,
                tell=self.tell,
                budget=budget,
            )
            best = search.run(start_advice, train, validation, self.recipe.train.seed)
            file = None
            comparison = None
            if best.advice not in (start_advice, ""):
                without_skill = self._score("", held_out)
                with_skill = self._score(search.write_skill_file(best.advice), held_out)
                file = str(self._write_skill(out, best.advice, train, folder))
                comparison = compare_scores(*load_scores(without_skill, with_skill))
            return SkillSummary(
                file=file,
                episodes=best.episodes,
                reflections=best.reflections,
                validation_scores=best.scores,
                held_out=comparison,
                folder=str(folder),
            )

    def _held_out_tasks(self, train: Sequence[Task]) -> list[Task]:
        """Return the tasks to score the skill on, without those that repeat a training task."""
        held_out, _ = evaluation_tasks(self.recipe)
        if shared := {task.id for task in train} & {task.id for task in held_out}:
            raise UserError(f"{min(shared)} is both searched on and held out.", "Set eval.split or tasks.held_out.")
        repeated = {repeat.task for repeat in repeated_tasks(train, (), held_out)}
        if len(repeated) == len(held_out):
            raise UserError("Every held-out task repeats one that is searched on.", "Set eval.source to other tasks.")
        if repeated:
            self.tell(f"Note: {len(repeated)} held-out tasks repeat one that is searched on, and are not scored.")
        return [task for task in held_out if task.id not in repeated]

    def _search_folder(self, train: Sequence[Task], validation: int) -> Path:
        """Return the search's folder. The same search finds it again, also if an older release began it."""
        recipe = _with_skill(self.recipe, self.recipe.agent.skill, samples=1)

        def folder_for(conditions: object) -> Path:
            return home() / "skills" / digest((conditions, self.reflector, validation, recipe.train.seed))

        today = score_conditions(recipe, task_digests(train)) | {MODEL: self.target.identity}
        older_folder = folder_for(older_conditions(today, recipe, self.target, train))
        return older_folder if older_folder.exists() else folder_for(today)

    def _play_for_search(self, folder: Path, skill_file: str, tasks: Sequence[Task], name: str) -> EvalResult:
        """Play one episode of each task without messages, and keep the transcripts in `folder`."""
        recipe = _with_skill(self.recipe, skill_file, samples=1)
        evaluation = Evaluation(
            recipe, self.target, tasks, self.progress, _say_nothing, self.key, transcripts_in=folder
        )
        result: EvalResult = self.wait_for(evaluation.run(name, []))
        return result

    def _score(self, skill_file: str, tasks: Sequence[Task]) -> str:
        """Evaluate with a skill file or with none, and return the evaluation's folder."""
        recipe = _with_skill(self.recipe, skill_file, samples=self.recipe.eval.samples)
        evaluation = Evaluation(recipe, self.target, tasks, self.progress, self.tell, self.key)
        result: EvalResult = self.wait_for(evaluation.run(None, []))
        refuse_unscored(result)
        return result.folder

    def _write_skill(self, out: Path, advice: str, train: Sequence[Task], search_folder: Path) -> Path:
        """Write the skill file, and leave a marker by which a later search knows that it may replace the file."""
        _check_out_folder(out)
        out.mkdir(parents=True, exist_ok=True)
        text = skill_text(out.name, _skill_description(train, self.reflector), advice)
        (search_folder / f"wrote-{digest(text.encode())}").touch()
        write_atomically(out / SKILL_FILE, text)
        return out / SKILL_FILE


def _with_skill(recipe: Recipe, skill_file: str, samples: int) -> Recipe:
    agent_settings = recipe.agent.model_copy(update={"skill": skill_file})
    eval_settings = recipe.eval.model_copy(update={"samples": samples})
    return recipe.model_copy(update={"agent": agent_settings, "eval": eval_settings})


def _say_nothing(_: str) -> None:
    pass


def _check_out_folder(out: Path) -> None:
    """Raise `UserError` unless `out` is a valid name for a skill, and holds no skill file but one of a search."""
    if not re.fullmatch(_SKILL_NAME, out.name) or len(out.name) > _MAX_NAME_CHARACTERS or out.is_file():
        raise UserError(
            f"--out {out} must be a folder whose name is valid as the name of a skill.",
            "Use small letters, digits and hyphens, as in .agents/skills/fixing-bugs.",
        )
    file = out / SKILL_FILE
    if not file.exists():
        return
    marker = f"wrote-{digest(read_bytes(file, 'skill file', 1))}"
    if not any((home() / "skills").glob(f"*/{marker}")):
        raise UserError(f"{file} exists already.", "Give another --out. Nothing of yours is overwritten.")


def _skill_description(tasks: Sequence[Task], reflector: Reflector) -> str:
    repos = {task.repo for task in tasks}
    repo = repos.pop()[:200] if len(repos) == 1 else ""
    return (
        f"How to find and fix bugs in {repo or 'this repository'}. Use it when asked to debug or fix its code. "
        f"Written by the model {reflector.model[:200]}."
    )
