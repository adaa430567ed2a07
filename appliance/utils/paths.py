"""Where state and shipped files live."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def home() -> Path:
    """The folder for runs, environments and caches. launch.sh works it out the same way."""
    if chosen := os.environ.get("APPLIANCE_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").absolute() / "appliance"


def shipped(name: str) -> Path:
    """`recipes`, `setup` or `pyproject.toml`. They lie inside the package in a wheel, and beside it in a checkout."""
    packaged = PACKAGE / "_shipped" / name
    return packaged if packaged.exists() else PACKAGE.parent / name
