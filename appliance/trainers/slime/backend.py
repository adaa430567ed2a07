"""The plan for two GPUs or more."""

from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import Machine
from appliance.recipe.notes import loss_notes
from appliance.recipe.schema import Recipe, SlimeConfig
from appliance.store.folder import RunFolder
from appliance.supervisor.checkpoints import newest_whole
from appliance.trainers.base import Plan, TrainerLaunch, recipe_notes, with_train
from appliance.trainers.model.download import config_folder
from appliance.trainers.settings import Schedule, SlimeSettings
from appliance.trainers.slime.convert import converted_folder
from appliance.trainers.slime.plan.flags import check_own_flags, slime_flags
from appliance.trainers.slime.plan.layout import Layout, fit, split
from appliance.trainers.slime.plan.model_flags import ModelShape, read_model
from appliance.trainers.slime.stack.select import cluster_stack, select_stack
from appliance.trainers.slime.stack.stack import Stack
from appliance.trainers.slime.stack.variables import across_nodes
from appliance.trainers.slime.worker.checkpoints import CheckpointFolder


@dataclass(frozen=True)
class SlimePlan(Plan):
    config: Path
    """The model's folder, which may hold no more than config.json yet."""
    shape: ModelShape
    layout: Layout
    stack: Stack

    @property
    def gpus(self) -> tuple[int, ...]:
        """Those of this machine."""
        return tuple(self.machine.by_index) if self.recipe.cluster.train_nodes else self.train_gpus + self.serve_gpus

    def trainer_steps(self) -> tuple[dict[str, str], dict[str, str]]:
        before = {
            "machine": "Check the driver, the GPUs, memory and disk",
            "stack": f"Get the GPU stack ({self.stack.title})",
            "verify": "Verify the stack on the GPUs",
            "flags": "Check the flags with Slime's parser",
        }
        return before, {"convert": "Convert the weights for Megatron"}

    def command(self, folder: Path) -> list[str]:
        return self.launch(folder, self.config, Path("/tmp/appliance-XXXXXXXX")).argv

    def launch(self, folder: Path, model: Path, sockets: Path) -> TrainerLaunch:
        weights, train = converted_folder(model, self.shape.flags, self.stack), self.recipe.train
        flags = slime_flags(self.recipe, self.shape, self.layout, model, weights, folder)
        command = self.stack.command(
            ["-m", "appliance.trainers.slime.worker", str(folder / "trainer.json"), *flags],
            gpus=self.gpus,
            readable=[model, weights, folder / "trainer.json"],
            writable=[folder / "checkpoints", sockets],
        )
        context, schedule = self.recipe.model.context, Schedule(train.steps, train.warmup_steps, train.lr_decay)
        cluster = self.recipe.cluster.address if self.recipe.cluster.train_nodes else ""
        variables, shared = across_nodes(command.env) if cluster else (command.env, ())
        settings = SlimeSettings(
            str(folder),
            str(sockets),
            context,
            train.updates_per_step,
            train.keep_checkpoints,
            schedule,
            train.dual_clip,
            cluster,
            shared,
        )
        return TrainerLaunch(command.argv, variables, settings)


def slime_plan(recipe: Recipe, machine: Machine, model: Path | None, run: Path | None) -> SlimePlan:
    """Without the `model` folder of an earlier start, this fetches config.json, once what needs none is checked."""
    split(recipe, machine)
    check_own_flags(recipe)
    config = model or config_folder(recipe.model)
    shape = read_model(config, recipe.slime.model_flags, recipe.slime.flags)
    layout = fit(_as_saved(recipe, run) if run else recipe, machine, shape)
    if "concurrency" not in recipe.train.model_fields_set:
        recipe = with_train(recipe, concurrency=layout.concurrency)
    stack = cluster_stack(recipe.slime) if recipe.cluster.train_nodes else select_stack(recipe.slime, machine.gpus)
    notes = (*layout.notes, *stack.notes, *recipe_notes(recipe), *loss_notes(recipe.train))
    gpus = (layout.train_gpus, layout.serve_gpus)
    return SlimePlan(recipe, machine, "slime", *gpus, layout.estimate, notes, config, shape, layout, stack)


def _as_saved(recipe: Recipe, run: Path) -> Recipe:
    """The optimizer's state loads only into the layout that saved it."""
    whole = newest_whole(RunFolder(run))
    last = CheckpointFolder.read(whole) if whole else None
    if not last or not last.iteration:
        return recipe
    for key, saved in last.layout.items():
        if (asked := getattr(recipe.slime, key)) != saved and asked != getattr(SlimeConfig(), key):
            raise UserError(
                f"The checkpoint of step {last.step} loads only with slime.{key} = {str(saved).lower()}.",
                "Leave that key to the plan, or export the model and start a new run from it.",
            )
    return recipe.model_copy(update={"slime": recipe.slime.model_copy(update=last.layout)})
