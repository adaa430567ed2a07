"""Finds a Python that has one of the extras in pyproject.toml, and installs the extra if need be."""

import hashlib
import re
import sys
from importlib import metadata
from pathlib import Path

from uv import find_uv_bin

from appliance.errors import InfraError
from appliance.install.environment import Environment, lock_file
from appliance.utils.paths import PACKAGE, home
from appliance.utils.progress import Progress

# For each package of each extra: the oldest version that fits, and the first that no longer does.
FITTING_VERSIONS: dict[str, dict[str, tuple[tuple[int, ...], tuple[int, ...] | None]]] = {
    "embedded": {"torch": ((2, 13), None), "transformers": ((5, 27), (6,)), "peft": ((0, 22), None)},
    "finetune": {"trl": ((1, 20), (1, 21)), "datasets": ((4, 7), None), "accelerate": ((1, 12), None)},
    "skills": {"gepa": ((0, 1), (0, 2))},
    "tune": {"optuna": ((4,), (6,))},
    "modal": {"swe-rex": ((1, 4), (2,)), "modal": ((1,), None), "boto3": ((1,), None)},
    "report": {"wandb": ((0, 32), (0, 33)), "tensorboard": ((2, 22), (3,))},
}


def extra_python(extra: str, progress: Progress) -> Path:
    """A Python that has this very `appliance` and an extra whose lock has its name."""
    return (
        Path(sys.executable)
        if installed_here(extra)
        else ensure_python(own_environment(extra, ("base", extra)), progress)
    )


def installed_here(extra: str) -> bool:
    """Reads only files: importing the packages may take seconds and hundreds of MiB."""
    try:
        return all(_fits(name, *bounds) for name, bounds in FITTING_VERSIONS[extra].items())
    except (metadata.PackageNotFoundError, OSError):
        return False


def own_environment(name: str, layers: tuple[str, ...]) -> Environment:
    # What it is made from is in its name, so a change builds a new one beside any that a run still uses.
    key = hashlib.sha256(bytes(PACKAGE) + b"\0" + bytes(Path(sys.executable).resolve()))
    for layer in layers:
        key.update(lock_file("cuda" if layer == "cpu" else layer).read_bytes())
    return Environment(home() / "envs" / f"{name}-{key.hexdigest()[:12]}", layers)


def ensure_python(environment: Environment, progress: Progress) -> Path:
    """Its Python. An exception from `progress` cancels."""
    if not environment.ready:
        environment.ensure(uv_program(), progress)
    return environment.python


def uv_program() -> Path:
    try:
        return Path(find_uv_bin())
    except FileNotFoundError as error:
        raise InfraError("The package uv is installed, but its program is missing.", "Reinstall uv.") from error


def _fits(name: str, oldest: tuple[int, ...], too_new: tuple[int, ...] | None) -> bool:
    version = tuple(int(number) for number in re.findall(r"\d+", metadata.version(name) or "")[:2])
    return version >= oldest and (too_new is None or version < too_new)
