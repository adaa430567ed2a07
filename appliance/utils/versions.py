"""The version of the appliance, and of the software that a run was made with."""

import platform
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from appliance.errors import InfraError
from appliance.utils.git import git
from appliance.utils.paths import PACKAGE, shipped_path

_PACKAGES = ("huggingface-hub", "tokenizers", "uv", "torch", "transformers", "peft")


@cache
def project_metadata() -> dict[str, Any]:
    """The `[project]` table of pyproject.toml. An environment made by launch.sh has no installed metadata of ours."""
    return dict(tomllib.loads(shipped_path("pyproject.toml").read_text(encoding="utf-8"))["project"])


def appliance_version() -> str:
    """The name and version, with the commit if this is a git checkout."""
    version = f"appliance {project_metadata()['version']}"
    if (PACKAGE.parent / ".git").exists():
        with suppress(InfraError):
            if commit := git(PACKAGE, "log", "-1", "--format=%H").stdout.decode().strip():
                return f"{version}, commit {commit}"
    return version


def versions() -> Iterator[str]:
    """One line for each part of the software that matters to a run."""
    yield f"{platform.platform()}, Python {platform.python_version()}"
    yield appliance_version()
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
    with suppress(OSError):
        yield Path("/proc/driver/nvidia/version").read_text()
