"""The search of `tune`, as an Optuna study. The study's journal lets the same command go on after an interruption."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import optuna
import tomli_w
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from appliance.errors import InfraError, UserError
from appliance.recipe.loading import dump_recipe, find_recipe, load_recipe, shipped_recipes, word_settings
from appliance.recipe.schema import Recipe
from appliance.store.folder import RunFolder, run_folder
from appliance.store.resumable import ResumableFolder
from appliance.tasks.splits import evaluation_tasks
from appliance.trainers.default_recipe import auto_recipe
from appliance.trainers.registry import backend_of
from appliance.tuning.space import SearchSpace, as_settings, extreme_values, recipe_values, space_size
from appliance.tuning.trials import TrialOutcome, delete_weights, run_trial
from appliance.utils.files import write_atomically
from appliance.utils.hashing import digest
from appliance.utils.paths import home
from appliance.utils.text import one_line

_FORMAT = 1
_OPTUNA_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_RANDOM_TRIALS = 4
_UNPRUNED_TRIALS = 2
_FAILURES_TO_GIVE_UP = 3


@dataclass(frozen=True)
class TrialResult:
    """One ended trial: its run, the settings that it tried, and its score. The fields are keys of `tune --json`."""

    run: str
    settings: list[str]
    state: str
    score: float | None
    reason: str


@dataclass(frozen=True)
class SearchResult:
    """The result of `tune`: the file of the best recipe, and every trial. The fields are keys of `tune --json`."""

    recipe: str
    best: TrialResult
    trials: list[TrialResult]


@dataclass(kw_only=True)
class RecipeSearch:
    """A search for the values of some recipe keys that give the best held-out score after a short run."""

    recipe_name: str
    settings: Sequence[str]
    """The user's `key=value` settings, which every trial shares."""
    space: SearchSpace
    steps: int
    """The training steps of a trial. With 0, they are a third of the recipe's, from 3 to 10."""
    check_and_plan: Callable[[Recipe, RunFolder], Recipe]
    """Checks a trial's recipe, and fits it to this machine."""
    say: Callable[[str], None]

    def run(self, trial_count: int, out: Path) -> SearchResult:
        """Run trials until `trial_count` have ended, and write the best one's recipe to `out`."""
        base = self._load_base_recipe()
        steps = self.steps or _default_steps(base)
        folder = home() / "tunes" / self._search_name(base, steps)
        own_copy = folder / "best.toml"
        _check_output_file(out, own_copy)
        with ResumableFolder(folder, "The same search").claim(wait_seconds=1):
            study = self._open_study(folder, base)
            trials = _ended_trials(study)
            while len(trials) < min(trial_count, space_size(self.space)):
                self._run_next_trial(study, folder.name, steps, position=f"{len(trials) + 1}/{trial_count}")
                trials = _ended_trials(study)
                _keep_only_best_weights(trials)
                if len(trials) >= _FAILURES_TO_GIVE_UP and all(trial.state == "failed" for trial in trials):
                    break
            best = _best_trial(trials)
            if not best:
                raise InfraError(f"No trial got a score. The last, {trials[-1].run}: {trials[-1].reason}")
            _check_output_file(out, own_copy)
            for path in (out, own_copy):
                write_atomically(path, self._recipe_text(best, out))
            return SearchResult(recipe=str(out), best=best, trials=trials)

    def _load_recipe(self, trial_settings: Sequence[str] = ()) -> Recipe:
        recipe = load_recipe(self.recipe_name, [*self.settings, *trial_settings], auto_recipe)
        backend_of(recipe)  # This refuses an unknown train.trainer.
        return recipe

    def _load_base_recipe(self) -> Recipe:
        """Load the recipe without any trial's settings, and refuse the mistakes that show before a trial has run."""
        if clashes := word_settings(self.settings).keys() & {*self.space, "run.name"}:
            raise UserError(f"{min(clashes)} is set by the search.", "Remove it from the settings.")
        base = self._load_recipe()
        if not base.eval.enabled:
            raise UserError("A trial's score is its held-out score, and eval.enabled is false.", "Set it to true.")
        for key, distribution in self.space.items():
            for value in extreme_values(distribution):
                self._load_recipe(as_settings({key: value}))
        evaluation_tasks(base)
        return base

    def _search_name(self, base: Recipe, steps: int) -> str:
        """The name of the search's folder, and the start of its runs' names. The same search gets the same name."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "-", Path(self.recipe_name).stem)[:40]
        identity = digest((_FORMAT, dump_recipe(base), self.space, steps))[:8]
        return f"tune-{stem}-{identity}"

    def _open_study(self, folder: Path, base: Recipe) -> optuna.Study:
        """Load or create the study. It first tries the recipe's own values, or else the trial that was interrupted."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = str(folder / "journal.log")
        # This process has claimed the folder, so a lock on the journal was left by a search that was killed.
        Path(f"{journal}.lock").unlink(missing_ok=True)
        study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal))),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            study_name="tune",
            direction="maximize",
            load_if_exists=True,
        )
        # With one seed, a resumed search would draw its first trials again.
        seed = (base.train.seed + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        if not study.trials:
            study.enqueue_trial(recipe_values(self.space, base))
        for interrupted in study.get_trials(states=[TrialState.RUNNING]):
            same_run = {key: value for key, value in interrupted.user_attrs.items() if key == "run"}
            study.enqueue_trial(interrupted.params, user_attrs=same_run)
            study.tell(interrupted.number, state=TrialState.FAIL)
        return study

    def _run_next_trial(self, study: optuna.Study, search_name: str, steps: int, position: str) -> None:
        trial = self._draw_new_trial(study)
        settings = as_settings(trial.params)
        folder = run_folder(trial.user_attrs.get("run") or f"{search_name}-{trial.number}")
        trial.set_user_attr("run", folder.name)
        self.say(f"Trial {position}, the run {folder.name}: {' '.join(settings)}")

        def should_prune(step: int, reward: float) -> bool:
            trial.report(reward, step)
            return trial.should_prune()

        short_run = [f"train.steps={steps}", "eval.every=0", f"run.name={folder.name}"]
        try:
            recipe = self.check_and_plan(self._load_recipe([*short_run, *settings]), folder)
        except UserError as error:
            outcome = TrialOutcome("failed", reason=error.cause)
        else:
            outcome = run_trial(folder, recipe, should_prune, self.say)
        trial.set_user_attr("ending", [outcome.state, outcome.reason])
        study.tell(trial, outcome.score, _OPTUNA_STATES[outcome.state])
        detail = one_line(outcome.reason, 600) or f"Held-out score: {outcome.score:.1%}."
        self.say(f"  {outcome.state.capitalize()}. {detail}")

    def _draw_new_trial(self, study: optuna.Study) -> optuna.Trial:
        """Ask the study for settings that have not been tried.

        Among few choices the sampler repeats its favourite. No run is spent on that, and a random draw picks instead.
        """
        tried = {frozenset(ended.settings) for ended in _ended_trials(study)}
        usual_sampler = study.sampler
        trial = study.ask(self.space)
        while frozenset(as_settings(trial.params)) in tried:
            study.tell(trial, state=TrialState.FAIL)
            study.sampler = optuna.samplers.RandomSampler(seed=trial.number)
            trial = study.ask(self.space)
        study.sampler = usual_sampler
        return trial

    def _recipe_text(self, best: TrialResult, out: Path) -> str:
        """A recipe that extends the user's own, with the user's settings and those of the best trial."""
        extends = self.recipe_name
        if extends not in shipped_recipes():
            extends = os.path.relpath(find_recipe(extends, Path.cwd()).resolve(), out.parent.resolve())
            if not extends.startswith("../"):
                extends = f"./{extends}"
        tables: dict[str, dict[str, object]] = {}
        for key, setting in word_settings([*self.settings, *best.settings]).items():
            table, name = key.split(".")
            tables.setdefault(table, {})[name] = setting.value
        comment = f"# Written by `appliance tune`. The run {best.run} solved {best.score:.1%} of held-out episodes."
        return f"{comment}\n{tomli_w.dumps({'extends': extends, **tables})}"


def _default_steps(recipe: Recipe) -> int:
    """A third of the recipe's steps, from 3 to 10, but no more than it has."""
    third = max(3, min(10, recipe.train.steps // 3))
    return min(recipe.train.steps, third)


def _ended_trials(study: optuna.Study) -> list[TrialResult]:
    """The trials that have an outcome. Those that were interrupted, or that repeated another, have none."""
    return [_result_of(trial) for trial in study.trials if "ending" in trial.user_attrs and trial.state.is_finished()]


def _result_of(trial: FrozenTrial) -> TrialResult:
    state, reason = trial.user_attrs["ending"]
    return TrialResult(
        run=trial.user_attrs["run"],
        settings=as_settings(trial.params),
        state=state,
        score=trial.value if state == "complete" else None,
        reason=reason,
    )


def _best_trial(trials: Sequence[TrialResult]) -> TrialResult | None:
    """The trial with the highest score. A tie goes to the earliest, which may be the recipe as it was."""
    scored = [trial for trial in trials if trial.score is not None]
    return max(scored, key=lambda trial: trial.score or 0, default=None)


def _keep_only_best_weights(trials: Sequence[TrialResult]) -> None:
    best = _best_trial(trials)
    for trial in trials:
        if trial != best:
            delete_weights(run_folder(trial.run))


def _check_output_file(out: Path, own_copy: Path) -> None:
    """Refuse an `out` that cannot be written, or that exists and is not what this search wrote there before."""
    is_ours = out.is_file() and own_copy.exists() and out.read_bytes() == own_copy.read_bytes()
    if out.exists() and not is_ours:
        raise UserError(f"{out} exists already.", "Give another --out. Nothing of yours is overwritten.")
    if not out.parent.is_dir():
        raise UserError(f"There is no folder {out.parent}.", "Create it, or give another --out.")
