"""The recipe that a machine gets when none is named."""

import math

from appliance.machine.detect import Machine, this_machine
from appliance.machine.gpus import strong_gpus
from appliance.recipe.loading import SMALL_MACHINE_RECIPE

STARTER = "starter"
_LEAST_GIB = {
    "swegym-qwen3.5-4b": {2: 139, 4: 79},
    "swegym-qwen3.5-4b-32k": {1: 139, 2: 79, 3: 79},
}
"""The GPU that a recipe needs, by how many train. No model is fetched to choose, so a test checks these figures."""
_SINGLE_GPU_GIB = 39
AUTO_RECIPES = (*_LEAST_GIB, "single-gpu", SMALL_MACHINE_RECIPE)


def default_recipe(machine: Machine) -> str:
    gpus = strong_gpus(machine).values()
    smallest, training = min((gpu.memory_gib for gpu in gpus), default=0), min(4, len(gpus) // 2)
    for name, least in _LEAST_GIB.items():
        if smallest >= least.get(training, math.inf):
            return name
    return "single-gpu" if machine.gpus and machine.gpus[0].memory_gib >= _SINGLE_GPU_GIB else STARTER


def auto_recipe(machine: Machine | None = None) -> str:
    """What `extends = "auto"` stands for, by default on this machine. It is meant for real code, as in a gym."""
    name = default_recipe(machine or this_machine())
    return name if name in AUTO_RECIPES else SMALL_MACHINE_RECIPE
