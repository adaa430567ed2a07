"""Where state and shipped files live."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def home() -> Path:
    """The folder for runs, environments and caches. launch.sh works it out the same way."""
    if chosen := os.environ.get("APPLIANCE_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").absolute() / "appliance"


def shipped_path(name: str) -> Path:
    """The path of `recipes`, `setup` or `pyproject.toml`: inside the package in a wheel, beside it in a checkout."""
    packaged = PACKAGE / "_shipped" / name
    return packaged if packaged.exists() else PACKAGE.parent / name


def nearest_existing(path: Path) -> Path:
    """The path itself if it exists, or else its nearest ancestor that does."""
    absolute = path.absolute()
    return next(candidate for candidate in (absolute, *absolute.parents) if os.path.exists(candidate))
