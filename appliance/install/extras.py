"""Finds a Python that has one of the extras in pyproject.toml, and installs the extra if need be."""

import hashlib
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from appliance.errors import InfraError
from appliance.install.environment import PythonEnvironment, lock_file
from appliance.utils.paths import PACKAGE, home
from appliance.utils.progress import Progress
from appliance.utils.versions import project_metadata


def extra_python(extra: str, progress: Progress) -> Path:
    """Return a Python that has this very `appliance` and an extra, which is installed from its lock if need be."""
    if installed_here(extra):
        return Path(sys.executable)
    return ensure_python(own_environment(extra, ("base", extra)), progress)


def installed_here(extra: str) -> bool:
    """Whether the running Python has an extra. This reads only metadata, since importing may take seconds."""
    try:
        return all(map(_is_met, extra_requirements(extra)))
    except (metadata.PackageNotFoundError, InvalidVersion, OSError):
        return False


def own_environment(name: str, layers: tuple[str, ...]) -> PythonEnvironment:
    """The environment of these locks in the state folder. It may not be built yet.

    Its name holds a digest of what it is made from, so a change builds a new one beside any that a run still uses.
    """
    key = hashlib.sha256(bytes(PACKAGE) + b"\0" + bytes(Path(sys.executable).resolve()))
    for layer in layers:
        key.update(lock_file("cuda" if layer == "cpu" else layer).read_bytes())
    return PythonEnvironment(home() / "envs" / f"{name}-{key.hexdigest()[:12]}", layers)


def ensure_python(environment: PythonEnvironment, progress: Progress) -> Path:
    """Build the environment if need be, and return its Python. An exception from `progress` cancels the build."""
    if not environment.ready:
        environment.ensure(uv_program(), progress)
    return environment.python


def uv_program() -> Path:
    try:
        return Path(find_uv_bin())
    except FileNotFoundError as error:
        raise InfraError("The package uv is installed, but its program is missing.", "Reinstall uv.") from error


def extra_requirements(extra: str) -> list[Requirement]:
    """The packages of an extra, with their version bounds from pyproject.toml."""
    return [Requirement(line) for line in project_metadata()["optional-dependencies"][extra]]


def _is_met(requirement: Requirement) -> bool:
    # A nightly or a vendor's build counts as the release that it leads to.
    installed = Version(metadata.version(requirement.name) or "")
    return installed.base_version in requirement.specifier
