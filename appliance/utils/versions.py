"""What a run was made with."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from appliance.errors import InfraError
from appliance.utils.git import git
from appliance.utils.paths import PACKAGE

_PACKAGES = ("appliance", "huggingface-hub", "tokenizers", "uv", "torch", "transformers", "peft")


def versions() -> Iterator[str]:
    yield f"{platform.platform()}, Python {platform.python_version()}"
    if (PACKAGE.parent / ".git").exists():
        with suppress(InfraError):
            yield f"commit {git(PACKAGE, 'log', '-1', '--format=%H').stdout.decode().strip()}"
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
    with suppress(OSError):
        yield Path("/proc/driver/nvidia/version").read_text()
