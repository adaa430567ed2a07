"""The smoke run of `doctor --full`: a small real run through all that a large one needs, judged stage by stage."""

import shutil
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from appliance.doctor import verdicts
from appliance.doctor.checks import CheckResult, quick_checks
from appliance.doctor.foreground import handle_stop_signals, run_to_end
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

_FIXED_SETTINGS = (
    "train.steps=2",
    "train.save_every=1",
    "train.keep_checkpoints=2",
    "eval.enabled=false",
    # With stale weights, a gap between logprobs would say nothing.
    "train.max_staleness=0",
    "health.pilot=false",
    "health.pause=false",
    "train.restarts=0",
    "train.max_hours=0",
    "report.wandb=off",
)
"""The stages depend on these, so the user cannot change them."""
_STARTER_SETTINGS = (
    "train.trainer=auto",
    # The starter's model solves a third of its tasks, so among 8 groups some have both outcomes.
    "train.groups=8",
    "train.updates_per_step=1",
    "train.importance_cap=2",
    "train.step_timeout=1800",
    "tasks.admission_runs=0",
)
"""Changes to the starter, which is used if the user names no recipe."""
_FULL_WEIGHTS_LR = 2e-5
"""The learning rate for training all weights. The starter's own is for LoRA."""
_MAIN_STAGES = ("train", "sync", "logprobs", "checkpoint", "resume", "export")
"""These are listed as skipped if they are not reached."""


@dataclass(frozen=True)
class StageResult:
    """How one stage of the smoke run ended. The fields are keys of `doctor --full --json`."""

    name: str
    result: str
    """`ok`, `failed`, `interrupted` or `skipped`."""
    seconds: float = 0
    detail: str = ""

    def __str__(self) -> str:
        duration = f"{self.seconds:.0f} s" if self.seconds >= 0.5 else ""
        return f"{self.result:<11}  {self.name:<10}  {duration:>6}  {self.detail}".rstrip()


def smoke_recipe(name: str | None, settings: Sequence[str]) -> Recipe:
    """The named recipe, or else the starter, cut down to two steps."""
    fixed_keys = {*word_settings(_FIXED_SETTINGS), "run.name"}
    if clashes := word_settings(settings).keys() & fixed_keys:
        raise UserError(f"`doctor --full` sets {min(clashes)} itself.", "Leave it out.")
    defaults = () if name else _STARTER_SETTINGS
    return load_recipe(name or STARTER, [*defaults, *settings, *_FIXED_SETTINGS], auto_recipe)


@dataclass
class SmokeRun:
    """A run that trains two steps, resumes for a third and exports, with the result of each stage."""

    recipe: Recipe
    folder: RunFolder
    say: Callable[[str], None]
    user_chose_lr: bool = True
    machine: Machine | None = None
    checks: list[CheckResult] = field(default_factory=list)
    plan: Plan | None = None
    stages: list[StageResult] = field(default_factory=list)

    def run(self) -> None:
        """Go through the stages. Whatever goes wrong is recorded in `stages`, and not raised."""
        self._begin_stage("detect")
        try:
            with handle_stop_signals(signal.default_int_handler):
                plan = self._make_plan()
                steps = self._train(plan)
                self._resume(plan, steps)
                self._export()
        except KeyboardInterrupt:
            self._end_stage("interrupted", "")
        except (ApplianceError, OSError) as error:
            self._end_stage("failed", str(error))
        except Exception:
            self._end_stage("failed", traceback.format_exc())
        reached = {stage.name for stage in self.stages}
        self.stages += [StageResult(name, "skipped") for name in _MAIN_STAGES if name not in reached]

    def _make_plan(self) -> Plan:
        self.machine = this_machine()
        self.checks = quick_checks(self.machine)
        self._begin_stage("plan")
        recipe = choose_backend(self.recipe, self.machine).adopt(self.recipe)
        if not recipe.train.lora_rank and not self.user_chose_lr:
            recipe = with_train(recipe, lr=_FULL_WEIGHTS_LR)
        recipe = recipe.model_copy(update={"run": recipe.run.model_copy(update={"name": self.folder.name})})
        self.plan = make_plan(recipe, self.machine)
        self._end_stage("ok", f"{self.plan.recipe.model.name} with the trainer {self.plan.trainer}")
        return self.plan

    def _train(self, plan: Plan) -> list[StepView]:
        """Run the first two steps, and judge the stages from set-up to the checkpoint."""
        self._begin_stage("start")
        try:
            run = run_to_end(self.folder, plan.recipe, self.say)
        finally:
            self._record_setup_stages()
        with Reader(self.folder) as reader:
            steps = reader.steps()
            episodes = reader.episodes(limit=0, step=2)
        if len(steps) < 2:
            _require_finished(run)
        self._end_stage("ok", verdicts.check_training(steps), at=steps[-1].ended)
        self._judge("sync", lambda: verdicts.check_weight_sync(steps[-1], episodes))
        self._judge("logprobs", lambda: verdicts.check_logprobs(steps, plan.precision))
        self._begin_stage("checkpoint", at=steps[-1].ended)
        _require_finished(run)
        files = find_checkpoint(self.folder, 2).path.rglob("*")
        self._end_stage("ok", f"step 2 takes {sum(path.stat().st_size for path in files) / 2**20:,.1f} MiB")
        return steps

    def _record_setup_stages(self) -> None:
        """Record the run's finished set-up steps as stages, and begin the first unfinished one, or else `train`."""
        if not self.folder.store.exists():
            return
        with Reader(self.folder) as reader:
            steps = reader.setup()
        for step in steps:
            self._begin_stage("serve" if step.name == "trainer" else step.name, at=step.started)
            if step.state != "done":
                return
            self._end_stage("ok", step.title, at=step.ended)
            self._begin_stage("train", at=step.ended)

    def _resume(self, plan: Plan, earlier_steps: list[StepView]) -> None:
        self._begin_stage("resume")
        _require_finished(run_to_end(self.folder, with_train(plan.recipe, steps=3), self.say))
        with Reader(self.folder) as reader:
            self._end_stage("ok", verdicts.check_resume(earlier_steps, reader.steps(), plan.precision))

    def _export(self) -> None:
        """Export step 2, and compare it with the final model, which is of step 3."""
        self._begin_stage("export")
        self.say("  Exporting step 2")
        out = default_folder(self.folder, 2)
        export_checkpoint(self.folder, 2, out, lambda *_: None)
        self._end_stage("ok", verdicts.check_weights_changed(out, self.folder.path / "model"))
        shutil.rmtree(out.parent)

    def _judge(self, name: str, check: Callable[[], str]) -> None:
        """Record a stage that the later ones do not depend on, so that its failure does not end the smoke run."""
        self._begin_stage(name)
        try:
            self._end_stage("ok", check())
        except ApplianceError as error:
            self._end_stage("failed", str(error))

    def _begin_stage(self, name: str, at: float | None = None) -> None:
        self._stage_name = name
        self._stage_began = at or time.time()

    def _end_stage(self, result: str, detail: str, at: float | None = None) -> None:
        seconds = round((at or time.time()) - self._stage_began, 1)
        self.stages.append(StageResult(name=self._stage_name, result=result, seconds=seconds, detail=detail))


def _require_finished(run: RunView) -> None:
    if run.state != "finished":
        raise InfraError(run.error or f"The run was {run.state} from outside.")
