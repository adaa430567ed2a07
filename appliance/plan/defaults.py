"""The recipe that a machine gets when none is named."""

from appliance.machine.detect import Machine
from appliance.plan.gpus import has_bfloat16

_NEEDS = {"swegym-qwen3.5-4b": ((8, 79), (4, 139)), "single-gpu": ((1, 39),)}
"""For each recipe, best first: how many GPUs of how many GiB it fits. A test holds these to the estimates."""


def default_recipe(machine: Machine) -> str:
    smallest = min((gpu.memory_gib * has_bfloat16(gpu) for gpu in machine.gpus), default=0)
    for name, needs in _NEEDS.items():
        if any(len(machine.gpus) >= count and smallest >= gib for count, gib in needs):
            return name
    return "starter"
