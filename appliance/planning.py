"""From a recipe and a machine to the plan of whichever trainer suits them."""

from dataclasses import replace

from appliance.machine.detect import Machine
from appliance.recipe.loading import load_recipe
from appliance.recipe.notes import loss_notes
from appliance.recipe.schema import Recipe, with_train
from appliance.rollout.budget import fit_budget, initial_settings
from appliance.rollout.notes import recipe_notes
from appliance.store.base_model import known_model
from appliance.store.folder import RunFolder
from appliance.trainers.base import Backend, Plan
from appliance.trainers.registry import choose_backend

_WORTH_A_NOTE = 0.9


def make_plan(recipe: Recipe, machine: Machine, folder: RunFolder | None = None) -> Plan:
    """Plan a run. One that exists in `folder` keeps its trainer, budget and model, and its concurrency may only fall."""
    earlier = load_recipe(str(folder.recipe)) if folder and folder.recipe.exists() else None
    backend = choose_backend(recipe, machine, earlier)
    recipe = backend.adopt(recipe)
    model = known_model(recipe, folder) if folder else None
    recipe = fit_budget(recipe, initial_settings(earlier) if earlier else {}, model)
    plan = backend.plan(recipe, machine.idle(), folder)
    if "concurrency" not in recipe.train.model_fields_set:
        most = plan.recipe.train.concurrency
        if earlier and earlier.train.concurrency < most:
            # The load may be the run's own, and another figure at each launch would count as a change to the recipe.
            plan = backend.plan(with_train(recipe, concurrency=earlier.train.concurrency), machine.idle(), folder)
        elif not earlier and machine != machine.idle():
            plan = _plan_under_load(backend, recipe, machine, folder, most)
    return replace(plan, notes=(*plan.notes, *recipe_notes(plan.recipe), *loss_notes(plan.recipe.train)))


def _plan_under_load(backend: Backend, recipe: Recipe, machine: Machine, folder: RunFolder | None, most: int) -> Plan:
    """The plan for what other programs leave of the machine. `most` is the concurrency that it would have if idle."""
    plan = backend.plan(recipe, machine, folder)
    concurrency = plan.recipe.train.concurrency
    if concurrency > _WORTH_A_NOTE * most:
        return plan
    note = (
        f"Other programs leave {machine.free_cpus} of {machine.cpus} cores and {machine.free_memory_gib:.0f} of "
        f"{machine.memory_gib:.0f} GiB, so train.concurrency is {concurrency}. If they will end soon, set "
        f"train.concurrency = {most}."
    )
    return replace(plan, load_notes=(note,))
