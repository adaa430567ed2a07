"""Chooses the Python that runs the embedded trainer, and installs PyTorch for it if need be."""

import hashlib
import re
import sys
from importlib import metadata
from pathlib import Path

from uv import find_uv_bin

from appliance.errors import InfraError
from appliance.home import PACKAGE, home
from appliance.progress import Progress
from appliance.provision._environment import Environment, lock_file

# The extra `embedded` in pyproject.toml: the oldest version that fits, and the first that no longer does.
FITTING_VERSIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...] | None]] = {
    "torch": ((2, 13), None),
    "transformers": ((5, 27), (6,)),
    "peft": ((0, 22), None),
}


def trainer_ready(cuda: bool) -> bool:
    """Whether `trainer_python` would answer without installing anything."""
    return _this_python_fits(cuda) or _own_environment(cuda).ready


def planned_python(cuda: bool) -> Path:
    """What `trainer_python` would answer."""
    return Path(sys.executable) if _this_python_fits(cuda) else _own_environment(cuda).python


def trainer_python(cuda: bool, progress: Progress) -> Path:
    """A Python that has the trainer's packages and this very `appliance`. An exception from `progress` cancels."""
    if _this_python_fits(cuda):
        return Path(sys.executable)
    environment = _own_environment(cuda)
    if not environment.ready:
        environment.ensure(_uv(), progress)
    return environment.python


def _own_environment(cuda: bool) -> Environment:
    device = "cuda" if cuda else "cpu"
    # What it is made from is in its name, so a change builds a new one beside any that a run still uses.
    key = hashlib.sha256(bytes(PACKAGE) + b"\0" + bytes(Path(sys.executable).resolve()))
    for layer in ("base", "trainer", "cuda"):
        key.update(lock_file(layer).read_bytes())
    return Environment(home() / "envs" / f"trainer-{device}-{key.hexdigest()[:12]}", ("base", "trainer", device))


def _uv() -> Path:
    try:
        return Path(find_uv_bin())
    except FileNotFoundError as error:
        raise InfraError("The package uv is installed, but its program is missing.", "Reinstall uv.") from error


def _this_python_fits(cuda: bool) -> bool:
    """Reads only files: importing torch takes seconds and hundreds of MiB."""
    try:
        return all(_version_fits(name) for name in FITTING_VERSIONS) and (not cuda or _torch_has_cuda())
    except (metadata.PackageNotFoundError, OSError):
        return False


def _version_fits(name: str) -> bool:
    oldest, too_new = FITTING_VERSIONS[name]
    version = tuple(int(number) for number in re.findall(r"\d+", metadata.version(name) or "")[:2])
    return version >= oldest and (too_new is None or version < too_new)


def _torch_has_cuda() -> bool:
    # The version alone does not tell: PyPI's CUDA build has no suffix.
    build = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    return re.search(r"""^cuda\b[^=\n]*= *['"]\d""", build, re.MULTILINE) is not None
