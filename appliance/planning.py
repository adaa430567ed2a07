"""From a recipe and a machine to the plan of whichever trainer suits them."""

from dataclasses import replace

from appliance.gym.demonstrations.expert.toolsets import toolset_of
from appliance.machine.detect import Machine
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import Recipe
from appliance.rollout.budget import fit_budget, initial_settings
from appliance.store.base_model import known_model
from appliance.store.folder import RunFolder
from appliance.trainers.base import Plan, settled, with_train
from appliance.trainers.embedded.backend import embedded_plan
from appliance.trainers.slime.backend import slime_plan

_WORTH_A_NOTE = 0.9


def make_plan(recipe: Recipe, machine: Machine, folder: RunFolder | None = None) -> Plan:
    """The run in `folder`, if there is one, keeps its trainer, budget and model. Its concurrency may only fall."""
    earlier = load_recipe(str(folder.recipe)) if folder and folder.recipe.exists() else None
    if recipe.warm_start.demonstrations:
        toolset_of(recipe.agent.name)
    recipe = settled(recipe, machine, earlier)
    model = known_model(recipe, folder) if folder else None
    recipe = fit_budget(recipe, initial_settings(earlier) if earlier else {}, model)
    if "concurrency" in recipe.train.model_fields_set:
        return _for_its_trainer(recipe, machine.idle(), folder)
    idle = _for_its_trainer(recipe, machine.idle(), folder)
    most = idle.recipe.train.concurrency
    if earlier:
        # The load may be the run's own, and another figure at each launch would count as a change to the recipe.
        kept = earlier.train.concurrency
        return idle if most <= kept else _for_its_trainer(with_train(recipe, concurrency=kept), machine.idle(), folder)
    plan = idle if machine == machine.idle() else _for_its_trainer(recipe, machine, folder)
    if (count := plan.recipe.train.concurrency) > _WORTH_A_NOTE * most:
        return plan
    note = (
        f"Other programs leave {machine.free_cpus} of {machine.cpus} cores and {machine.free_memory_gib:.0f} of "
        f"{machine.memory_gib:.0f} GiB, so train.concurrency is {count}. If they will end soon, set "
        f"train.concurrency = {most}."
    )
    return replace(plan, load_notes=(note,))


def _for_its_trainer(recipe: Recipe, machine: Machine, folder: RunFolder | None) -> Plan:
    if recipe.train.trainer == "slime":
        return slime_plan(
            recipe, machine, known_model(recipe, folder) if folder else None, folder.path if folder else None
        )
    return embedded_plan(recipe, machine)
