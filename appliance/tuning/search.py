"""The study: which trial comes next, and the recipe of the best. Its journal lets the same command go on."""

import hashlib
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
from appliance.tuning.space import Space, extremes, own_values, size_of, words_of
from appliance.tuning.trials import Ending, drop_weights, play
from appliance.utils.files import write_atomically
from appliance.utils.paths import home
from appliance.utils.text import one_line

_FORMAT = 1
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_RANDOM_TRIALS, _UNPRUNED_TRIALS, _HOPELESS = 4, 2, 3


@dataclass(frozen=True)
class Trial:
    run: str
    settings: list[str]
    state: str
    score: float | None
    reason: str


@dataclass(frozen=True)
class Tuning:
    recipe: str
    best: Trial
    trials: list[Trial]


@dataclass
class Study:
    name: str
    words: Sequence[str]
    space: Space
    steps: int
    prepared: Callable[[Recipe, RunFolder], Recipe]
    """Checks a recipe, and fits it to this machine."""
    tell: Callable[[str], None]

    def run(self, trials: int, out: Path) -> Tuning:
        base = self._checked_base()
        self._steps = self.steps or min(base.train.steps, max(3, min(10, base.train.steps // 3)))
        digest = hashlib.sha256(repr((_FORMAT, dump_recipe(base), self.space, self._steps)).encode()).hexdigest()[:8]
        self._stem = f"tune-{re.sub(r'[^A-Za-z0-9_-]+', '-', Path(self.name).stem)[:40]}-{digest}"
        folder = home() / "tunes" / self._stem
        _refuse_foreign(out, folder / "best.toml")
        with ResumableFolder(folder, "The same search").claim(wait_seconds=1):
            study = self._opened(folder, base)
            while len(ended := _ended(study)) < trials and not self._exhausted(ended):
                self._trial(study, f"{len(ended) + 1}/{trials}")
                if len(ended := _ended(study)) >= _HOPELESS and all(each.state == "failed" for each in ended):
                    break
            if not (best := _best(ended := _ended(study))):
                raise InfraError(f"No trial got a score. The last, {ended[-1].run}: {ended[-1].reason}")
            _refuse_foreign(out, folder / "best.toml")
            for path in (out, folder / "best.toml"):
                write_atomically(path, self._recipe_text(best, out))
            return Tuning(str(out), best, ended)

    def _checked_base(self) -> Recipe:
        if clash := sorted(word_settings(self.words).keys() & {*self.space, "run.name"}):
            raise UserError(f"{clash[0]} is set by the search.", "Remove it from the settings.")
        base = load_recipe(self.name, self.words, auto_recipe)
        if not base.eval.enabled:
            raise UserError("A trial's score is its held-out score, and eval.enabled is false.", "Set it to true.")
        for key, each in self.space.items():
            for value in extremes(each):
                load_recipe(self.name, [*self.words, *words_of({key: value})], auto_recipe)
        evaluation_tasks(base)
        return base

    def _opened(self, folder: Path, base: Recipe) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = str(folder / "journal.log")
        # Only we can hold it, so it is that of a search which was killed.
        Path(f"{journal}.lock").unlink(missing_ok=True)
        study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal))),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            study_name="tune",
            direction="maximize",
            load_if_exists=True,
        )
        # With one seed, a resumed search would draw its first trials again.
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=(base.train.seed + len(study.trials)) % 2**32
        )
        if not study.trials:
            study.enqueue_trial(own_values(self.space, base))
        for interrupted in study.get_trials(states=[TrialState.RUNNING]):
            study.enqueue_trial(
                interrupted.params, {key: value for key, value in interrupted.user_attrs.items() if key == "run"}
            )
            study.tell(interrupted.number, state=TrialState.FAIL)
        return study

    def _trial(self, study: optuna.Study, place: str) -> None:
        trial = self._new_trial(study)
        settings = words_of(trial.params)
        folder = run_folder(trial.user_attrs.get("run") or f"{self._stem}-{trial.number}")
        trial.set_user_attr("run", folder.name)
        self.tell(f"Trial {place}, the run {folder.name}: {' '.join(settings)}")

        def is_poor(step: int, reward: float) -> bool:
            trial.report(reward, step)
            return trial.should_prune()

        short = [f"train.steps={self._steps}", "eval.every=0", f"run.name={folder.name}"]
        try:
            recipe = self.prepared(load_recipe(self.name, [*self.words, *short, *settings], auto_recipe), folder)
        except UserError as error:
            ending = Ending("failed", reason=error.cause)
        else:
            ending = play(folder, recipe, is_poor, self.tell)
        trial.set_user_attr("ending", [ending.state, ending.reason])
        study.tell(trial, ending.score, _STATES[ending.state])
        self.tell(
            f"  {ending.state.capitalize()}. "
            + (one_line(ending.reason, 600) or f"Held-out score: {ending.score:.1%}.")
        )
        for each in (ended := _ended(study)):
            if each != _best(ended):
                drop_weights(run_folder(each.run))

    def _new_trial(self, study: optuna.Study) -> optuna.Trial:
        """Among few choices the sampler repeats its favourite. No run is spent on that, and chance picks instead."""
        tried, sampler = {frozenset(each.settings) for each in _ended(study)}, study.sampler
        while frozenset(words_of((trial := study.ask(self.space)).params)) in tried:
            study.tell(trial, state=TrialState.FAIL)
            study.sampler = optuna.samplers.RandomSampler(trial.number)
        study.sampler = sampler
        return trial

    def _exhausted(self, ended: list[Trial]) -> bool:
        return len(ended) >= size_of(self.space)

    def _recipe_text(self, best: Trial, out: Path) -> str:
        base = self.name
        if base not in shipped_recipes():
            base = os.path.relpath(find_recipe(base, Path.cwd()).resolve(), out.parent.resolve())
            base = base if base.startswith("../") else f"./{base}"
        tables: dict[str, dict[str, object]] = {}
        for key, setting in word_settings([*self.words, *best.settings]).items():
            table, name = key.split(".")
            tables.setdefault(table, {})[name] = setting.value
        comment = f"# Written by `appliance tune`. The run {best.run} solved {best.score:.1%} of held-out episodes."
        return f"{comment}\n{tomli_w.dumps({'extends': base, **tables})}"


def _ended(study: optuna.Study) -> list[Trial]:
    """Without those that were interrupted, or that repeated another."""
    return [_trial(each) for each in study.trials if "ending" in each.user_attrs and each.state.is_finished()]


def _trial(trial: FrozenTrial) -> Trial:
    state, reason = trial.user_attrs["ending"]
    return Trial(
        trial.user_attrs["run"], words_of(trial.params), state, trial.value if state == "complete" else None, reason
    )


def _best(trials: Sequence[Trial]) -> Trial | None:
    """Of equal ones the first, which may be the recipe as it was."""
    return max((each for each in trials if each.score is not None), key=lambda each: each.score or 0, default=None)


def _refuse_foreign(out: Path, ours: Path) -> None:
    if out.exists() and not (out.is_file() and ours.exists() and out.read_bytes() == ours.read_bytes()):
        raise UserError(f"{out} exists already.", "Give another --out. Nothing of yours is overwritten.")
    if not out.parent.is_dir():
        raise UserError(f"There is no folder {out.parent}.", "Create it, or give another --out.")
