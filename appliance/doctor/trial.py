"""`doctor --full`: a small real run through everything that a large one needs, judged stage by stage."""

import shutil
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from appliance.doctor import verdicts
from appliance.doctor.checks import Check, quick_checks
from appliance.doctor.trial_run import on_ending_signals, run_to_end
from appliance.errors import ApplianceError, InfraError, UserError
from appliance.machine.detect import Machine, this_machine
from appliance.planning import make_plan
from appliance.recipe.loading import load_recipe, word_settings
from appliance.recipe.schema import Recipe, with_train
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.views import RunView, StepView
from appliance.trainers.base import Plan
from appliance.trainers.checkpoints import find_checkpoint
from appliance.trainers.default_recipe import STARTER, auto_recipe
from appliance.trainers.export import default_folder, export_checkpoint
from appliance.trainers.registry import choose_backend

_FIXED = (
    *("train.steps=2", "train.save_every=1", "train.keep_checkpoints=2", "eval.enabled=false"),
    # With stale weights, a gap between logprobs would say nothing.
    "train.max_staleness=0",
    *("health.pilot=false", "health.pause=false", "train.restarts=0", "train.max_hours=0", "report.wandb=off"),
)
# The starter's model solves a third of its tasks, so among 8 groups some have both outcomes.
_SMALL = (
    *("train.trainer=auto", "train.groups=8", "train.updates_per_step=1", "train.importance_cap=2"),
    *("train.step_timeout=1800", "tasks.admission_runs=0"),
)
_ALL_WEIGHTS_LR = 2e-5
"""The starter's own rate is for LoRA."""
_JUDGED = ("train", "sync", "logprobs", "checkpoint", "resume", "export")


@dataclass(frozen=True)
class Stage:
    name: str
    result: str
    """`ok`, `failed`, `interrupted` or `skipped`."""
    seconds: float = 0
    detail: str = ""

    def __str__(self) -> str:
        took = f"{self.seconds:.0f} s" if self.seconds >= 0.5 else ""
        return f"{self.result:<11}  {self.name:<10}  {took:>6}  {self.detail}".rstrip()


def trial_recipe(name: str | None, settings: Sequence[str]) -> Recipe:
    if fixed := sorted(word_settings(settings).keys() & {*word_settings(_FIXED), "run.name"}):
        raise UserError(f"`doctor --full` sets {fixed[0]} itself.", "Leave it out.")
    return load_recipe(name or STARTER, [*(() if name else _SMALL), *settings, *_FIXED], auto_recipe)


@dataclass
class TrialRun:
    recipe: Recipe
    folder: RunFolder
    say: Callable[[str], None]
    own_rate: bool = True
    """Whether train.lr is the user's choice."""
    machine: Machine | None = None
    checks: list[Check] = field(default_factory=list)
    plan: Plan | None = None
    stages: list[Stage] = field(default_factory=list)

    def run(self) -> None:
        """Whatever goes wrong ends up in `stages`."""
        self._begin("detect")
        try:
            with on_ending_signals(signal.default_int_handler):
                plan = self._plan()
                steps = self._train(plan)
                self._resume(plan, steps)
                self._export()
        except KeyboardInterrupt:
            self._end("interrupted", "")
        except (ApplianceError, OSError) as error:
            self._end("failed", str(error))
        except Exception:
            self._end("failed", traceback.format_exc())
        reached = {stage.name for stage in self.stages}
        self.stages += [Stage(name, "skipped") for name in _JUDGED if name not in reached]

    def _plan(self) -> Plan:
        self.machine = this_machine()
        self.checks = quick_checks(self.machine)
        self._begin("plan")
        recipe = choose_backend(self.recipe, self.machine).adopt(self.recipe)
        if not (recipe.train.lora_rank or self.own_rate):
            recipe = with_train(recipe, lr=_ALL_WEIGHTS_LR)
        recipe = recipe.model_copy(update={"run": recipe.run.model_copy(update={"name": self.folder.name})})
        self.plan = plan = make_plan(recipe, self.machine)
        self._end("ok", f"{plan.recipe.model.name} with the trainer {plan.trainer}")
        return plan

    def _train(self, plan: Plan) -> list[StepView]:
        self._begin("start")
        try:
            run = run_to_end(self.folder, plan.recipe, self.say)
        finally:
            self._take_setup()
        with Reader(self.folder) as reader:
            steps, episodes = reader.steps(), reader.episodes(0, step=2)
        if len(steps) < 2:
            _must_have_finished(run)
        self._end("ok", verdicts.trained(steps), steps[-1].ended)
        with self._judging("sync"):
            self._end("ok", verdicts.synced(steps[-1], episodes))
        with self._judging("logprobs"):
            self._end("ok", verdicts.agreeing(steps, plan.precision))
        self._begin("checkpoint", steps[-1].ended)
        _must_have_finished(run)
        files = find_checkpoint(self.folder, 2).path.rglob("*")
        self._end("ok", f"step 2 takes {sum(path.stat().st_size for path in files) / 2**20:,.1f} MiB")
        return steps

    def _take_setup(self) -> None:
        """The run's set-up steps become stages, and the one that it has not finished the current one."""
        if not self.folder.store.exists():
            return
        with Reader(self.folder) as reader:
            steps = reader.setup()
        for step in steps:
            self._begin("serve" if step.name == "trainer" else step.name, step.started)
            if step.state != "done":
                return
            self._end("ok", step.title, step.ended)
            self._begin("train", step.ended)

    def _resume(self, plan: Plan, before: list[StepView]) -> None:
        self._begin("resume")
        _must_have_finished(run_to_end(self.folder, with_train(plan.recipe, steps=3), self.say))
        with Reader(self.folder) as reader:
            self._end("ok", verdicts.resumed(before, reader.steps(), plan.precision))

    def _export(self) -> None:
        self._begin("export")
        self.say("  Exporting step 2")
        out = default_folder(self.folder, 2)
        export_checkpoint(self.folder, 2, out, lambda *_: None)
        self._end("ok", verdicts.moved(out, self.folder.path / "model"))
        shutil.rmtree(out.parent)

    @contextmanager
    def _judging(self, name: str) -> Iterator[None]:
        """A stage that the later ones do not need."""
        self._begin(name)
        try:
            yield
        except ApplianceError as error:
            self._end("failed", str(error))

    def _begin(self, name: str, when: float | None = None) -> None:
        self._current, self._began = name, when or time.time()

    def _end(self, result: str, detail: str, when: float | None = None) -> None:
        self.stages.append(Stage(self._current, result, round((when or time.time()) - self._began, 1), detail))


def _must_have_finished(run: RunView) -> None:
    if run.state != "finished":
        raise InfraError(run.error or f"The run was {run.state} from outside.")
