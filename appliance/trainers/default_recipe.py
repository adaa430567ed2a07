"""The recipe that a machine gets when none is named."""

import math

from appliance.machine.detect import Machine, this_machine
from appliance.machine.gpus import strong_gpus
from appliance.recipe.loading import SMALL_MACHINE_RECIPE

STARTER = "starter"
_MIN_GPU_GIB = {
    "swegym-qwen3.5-4b": {2: 139, 4: 79},
    "swegym-qwen3.5-4b-32k": {1: 139, 2: 79, 3: 79},
}
"""The GPU memory that a recipe needs, by the number of GPUs that train.

No model is fetched to choose a recipe, so a test checks these figures.
"""
_SINGLE_GPU_GIB = 39
AUTO_RECIPES = (*_MIN_GPU_GIB, "single-gpu", SMALL_MACHINE_RECIPE)


def default_recipe(machine: Machine) -> str:
    """Return the name of the largest shipped recipe that the machine's GPUs can run."""
    gpus = strong_gpus(machine).values()
    smallest_gib = min((gpu.memory_gib for gpu in gpus), default=0)
    training_gpus = min(4, len(gpus) // 2)
    for name, needed_gib in _MIN_GPU_GIB.items():
        if smallest_gib >= needed_gib.get(training_gpus, math.inf):
            return name
    if machine.gpus and machine.gpus[0].memory_gib >= _SINGLE_GPU_GIB:
        return "single-gpu"
    return STARTER


def auto_recipe(machine: Machine | None = None) -> str:
    """Return the recipe that `extends = "auto"` stands for. It is meant for real code, so it is never the starter."""
    name = default_recipe(machine or this_machine())
    return name if name in AUTO_RECIPES else SMALL_MACHINE_RECIPE
