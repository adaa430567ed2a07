"""From the words and options of `eval` to a recipe and a subject."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.evaluation.endpoint import endpoint_target
from appliance.evaluation.folder import FACT, description_in, evaluation_folder
from appliance.evaluation.target import EvalTarget, checkpoint_target, model_target
from appliance.gateway.clients.openai import base_url
from appliance.recipe.loading import (
    Setting,
    Settings,
    build_recipe,
    file_settings,
    find_recipe,
    load_recipe,
    merge_settings,
    word_settings,
)
from appliance.recipe.schema import RUN_NAME, Recipe
from appliance.rollout.budget import InitialSettings, fit_budget, fit_endpoint_budget, initial_settings
from appliance.store.base_model import known_model
from appliance.store.folder import RunFolder, all_runs, find_run, run_folder
from appliance.store.reader import Reader
from appliance.trainers.checkpoints import chosen_step
from appliance.trainers.default_recipe import auto_recipe
from appliance.utils.progress import Progress
from appliance.utils.text import did_you_mean

_MEANT = {"tasks.limit": "eval.limit", "train.temperature": "eval.temperature", "run.name": "--name"}


@dataclass(frozen=True)
class EvalOptions:
    name: str | None
    words: Sequence[str]
    step: int | None = None
    best: bool = False
    endpoint: str | None = None
    model: str | None = None
    training_tasks: bool = False
    """Whether those are played too, so that the keys which choose them apply."""
    evaluation: str | None = None
    """Its --name. One that exists keeps the budget that it began with."""

    def recipe_and_run(self) -> tuple[Recipe, RunFolder | None]:
        """The recipe has the budget that `up` would give it."""
        recipe, run = self._as_written()
        began = self._began(run)
        if self.model:
            return fit_endpoint_budget(recipe, began), run
        return fit_budget(recipe, began, known_model(recipe, run) if run else None), run

    def _began(self, run: RunFolder | None) -> InitialSettings:
        folder = None if self.evaluation is None else evaluation_folder(self.evaluation)
        if folder and folder.store.exists():
            with Reader(folder) as reader:
                if reader.episodes(limit=1):
                    return description_in(reader.get(FACT), folder).conditions
        return initial_settings(load_recipe(str(run.recipe))) if run else {}

    def _as_written(self) -> tuple[Recipe, RunFolder | None]:
        given = word_settings(self.words)
        self._refuse_contradictions(given)
        run, settings = self._run(given), Settings()
        if path := run.recipe if run else self._recipe_file():
            settings = file_settings(path, auto_recipe)
        elif source := given.get("eval.source") or given.get("tasks.source"):
            revision = {"eval.revision": given["tasks.revision"]} if "tasks.revision" in given else {}
            settings = {"tasks.source": source, "eval.source": source} | revision
        else:
            raise UserError("Nothing says which tasks to score on.", "Set eval.source, or name a recipe or a run.")
        # What a run holds out is no concern here, so the recipe's checks of that are turned off.
        settings = merge_settings(settings, given) | {"eval.enabled": Setting(False, "")}
        recipe = build_recipe(settings | ({"model.name": Setting(self.model, "--model")} if self.model else {}), "eval")
        if self.training_tasks:
            return recipe, None if "model.name" in given else run
        if recipe.eval.source and (idle := sorted(given.keys() & {"tasks.include", "tasks.exclude", "tasks.split"})):
            raise UserError(f"{idle[0]} does not apply to eval.source.", "Choose with eval.split and eval.limit.")
        if path and recipe.eval.source and "tasks.source" in given and "eval.source" not in given:
            raise UserError("This recipe evaluates on eval.source, not on tasks.source.", "Set eval.source.")
        return recipe, None if "model.name" in given else run

    def subject(self, recipe: Recipe, run: RunFolder | None, progress: Progress) -> EvalTarget:
        if self.endpoint is not None and self.model:
            return endpoint_target(base_url(self.endpoint), self.model, run)
        if run:
            return checkpoint_target(run, chosen_step(run, self.step, self.best))
        return model_target(recipe.model, progress)

    @property
    def _wants_checkpoint(self) -> bool:
        return self.step is not None or self.best

    def _refuse_contradictions(self, given: Settings) -> None:
        if (self.endpoint is None) == bool(self.model):
            fix = "Give both, with the name that the server knows. For local weights, set model.name instead."
            raise UserError("--endpoint and --model go together.", fix)
        ways = {"--endpoint": self.model, "model.name": "model.name" in given}
        ways["--best" if self.best else "--step"] = self._wants_checkpoint
        if len(named := [way for way, used in ways.items() if used]) > 1:
            raise UserError(f"{named[0]} and {named[1]} both say what is scored.", "Give one of them.")
        if wrong := next(
            (key for key in _MEANT if key in given and not (self.training_tasks and key == "tasks.limit")), None
        ):
            raise UserError(f"{wrong} changes nothing in an evaluation.", f"Use {_MEANT[wrong]}.")
        if self.model and (local := sorted(given.keys() & {"model.thinking", "model.tool_format", "model.revision"})):
            raise UserError(f"{local[0]} does not reach an endpoint.", "Set it where the server is started.")

    def _run(self, given: Settings) -> RunFolder | None:
        if self.name is None:
            return None if self.model or "model.name" in given else find_run(None)
        folder = run_folder(self.name) if re.fullmatch(RUN_NAME, self.name) else RunFolder(Path(self.name))
        return find_run(self.name) if self._wants_checkpoint or folder.store.exists() else None

    def _recipe_file(self) -> Path | None:
        try:
            return None if self.name is None else find_recipe(self.name, Path.cwd())
        except UserError as error:
            guess = did_you_mean(self.name or "", [run.name for run in all_runs()])
            cause = error.cause.replace("no recipe", "no run or recipe") + guess
            raise UserError(cause, f"{error.fix} A model is model.name=NAME.") from None
