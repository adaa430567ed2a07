"""Planning a run: it chooses the trainer back end, fits the agent's budget, and has the back end make its plan."""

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
"""The user is told if the load cuts the concurrency to this share of the idle machine's, or less."""


def make_plan(recipe: Recipe, machine: Machine, folder: RunFolder | None = None) -> Plan:
    """Plan a run. One that exists in `folder` keeps its trainer, budget and model. Its concurrency may only fall."""
    earlier = load_recipe(str(folder.recipe)) if folder and folder.recipe.exists() else None
    backend = choose_backend(recipe, machine, earlier)
    recipe = backend.adopt(recipe)
    model = known_model(recipe, folder) if folder else None
    recipe = fit_budget(recipe, initial_settings(earlier) if earlier else {}, model)
    plan = backend.plan(recipe, machine.idle(), folder)
    if "concurrency" not in recipe.train.model_fields_set:
        idle_concurrency = plan.recipe.train.concurrency
        if earlier and earlier.train.concurrency < idle_concurrency:
            # The load may be the run's own, and another figure at each launch would count as a change to the recipe.
            plan = backend.plan(with_train(recipe, concurrency=earlier.train.concurrency), machine.idle(), folder)
        elif not earlier and machine != machine.idle():
            plan = _plan_under_load(backend, recipe, machine, folder, idle_concurrency)
    return replace(plan, notes=(*plan.notes, *recipe_notes(plan.recipe), *loss_notes(plan.recipe.train)))


def _plan_under_load(
    backend: Backend, recipe: Recipe, machine: Machine, folder: RunFolder | None, idle_concurrency: int
) -> Plan:
    """Plan for what other programs leave of the machine, with a note if that costs much concurrency."""
    plan = backend.plan(recipe, machine, folder)
    concurrency = plan.recipe.train.concurrency
    if concurrency > _WORTH_A_NOTE * idle_concurrency:
        return plan
    note = (
        f"Other programs leave {machine.free_cpus} of {machine.cpus} cores and {machine.free_memory_gib:.0f} of "
        f"{machine.memory_gib:.0f} GiB, so train.concurrency is {concurrency}. If they will end soon, set "
        f"train.concurrency = {idle_concurrency}."
    )
    return replace(plan, load_notes=(note,))
