"""Chooses the way to the GPU stack. It asks this machine's tools, and changes nothing."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import TaskError, UserError
from appliance.install.find_python import RAY_PYTHON, named_python, python_with
from appliance.machine.detect import Gpu
from appliance.recipe.schema import SlimeConfig
from appliance.sandbox.images.reference import parse_reference
from appliance.trainers.slime.stack.containers import ApptainerStack, DockerStack, PodmanStack
from appliance.trainers.slime.stack.environment import BuiltEnvironment
from appliance.trainers.slime.stack.pins import read_pins
from appliance.trainers.slime.stack.preinstalled import PYTHON_VARIABLE, Preinstalled
from appliance.trainers.slime.stack.stack import Stack
from appliance.trainers.slime.stack.variables import host_variables

_TOOLS: dict[str, type[DockerStack | ApptainerStack]] = {
    "docker": DockerStack,
    "podman": PodmanStack,
    "apptainer": ApptainerStack,
}


def select_stack(settings: SlimeConfig, gpus: Sequence[Gpu]) -> Stack:
    pins = read_pins()
    _check_image(settings)
    if settings.stack == "present":
        return Stack(Preinstalled(named_python(PYTHON_VARIABLE) or _stack_python_with("sglang")), pins)
    if settings.stack == "environment":
        return Stack(BuiltEnvironment(pins.environment, gpus), pins)
    if settings.stack != "auto":
        return Stack(_TOOLS[settings.stack](pins.image, settings.image, bool(gpus)), pins)
    if not settings.image and (
        python := named_python(PYTHON_VARIABLE) or _stack_python_with("sglang", "transformer_engine")
    ):
        return Stack(Preinstalled(python), pins)
    passed_over = []
    for tool in filter(shutil.which, _TOOLS):
        way = _TOOLS[tool](pins.image, settings.image, bool(gpus))
        if not (obstacle := way.obstacle()):
            return Stack(way, pins)
        passed_over.append(f"{obstacle[0]} {obstacle[1]} to use Slime's image.")
    if settings.image:
        raise UserError(
            " ".join(["slime.image is set, but no container tool can run it.", *passed_over]),
            "Set up Docker, Podman or Apptainer, or remove slime.image.",
        )
    return Stack(BuiltEnvironment(pins.environment, gpus), pins, passed_over)


def cluster_stack(settings: SlimeConfig) -> Stack:
    """Slime's workers are Ray's, so the stack is whatever Python the cluster runs."""
    if settings.stack not in ("auto", "present") or settings.image:
        raise UserError(
            "With cluster.train_nodes, Slime runs in the cluster's own Python, and not in a stack of its own.",
            "Remove slime.stack and slime.image, and start Ray from Slime's image on each node.",
        )
    return Stack(
        Preinstalled(
            named_python(PYTHON_VARIABLE) or named_python(RAY_PYTHON) or _stack_python_with("sglang"), confined=False
        ),
        read_pins(),
    )


def _check_image(settings: SlimeConfig) -> None:
    if not settings.image:
        return
    if settings.stack in ("present", "environment"):
        raise UserError(
            f'slime.image is set, but slime.stack = "{settings.stack}" uses no image.', "Remove one of them."
        )
    if settings.image.startswith("/"):
        if settings.stack != "apptainer":
            raise UserError("slime.image is a file, which only Apptainer can run.", 'Set slime.stack = "apptainer".')
        return
    try:
        parse_reference(settings.image)
    except TaskError as error:
        raise UserError(f"slime.image: {error.cause}", error.fix) from None


def _stack_python_with(*modules: str) -> Path | None:
    return python_with(*modules, env=host_variables())
