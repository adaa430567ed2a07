"""From a recipe and a machine to the plan of whichever trainer suits them."""

from pathlib import Path

from appliance.machine.detect import Machine
from appliance.plan.plan import Plan, settled
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import Recipe
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.supervisor.embedded_plan import embedded_plan
from appliance.supervisor.slime_plan import slime_plan


def planned(recipe: Recipe, machine: Machine, folder: RunFolder | None = None) -> Plan:
    """The run in `folder`, if there is one, keeps its trainer and its model's files."""
    earlier = load_recipe(str(folder.recipe)) if folder and folder.recipe.exists() else None
    recipe = settled(recipe, machine, earlier)
    if recipe.train.trainer == "slime":
        return slime_plan(
            recipe, machine, known_model(recipe, folder) if folder else None, folder.path if folder else None
        )
    return embedded_plan(recipe, machine)


def known_model(recipe: Recipe, folder: RunFolder) -> Path | None:
    """A resumed run keeps the files that it began with, even if the hub has newer ones."""
    if not folder.store.exists():
        return None
    with Reader(folder) as reader:
        name, known = reader.get("model_name"), reader.get("model_folder")
    usable = name == recipe.model.name and isinstance(known, str) and Path(known, "config.json").exists()
    return Path(str(known)) if usable else None
