"""The names of folders that belong to one training step, such as `step-00000025`."""

from pathlib import Path

STEP_PATTERN = "step-" + "[0-9]" * 8


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int:
    """The step in a folder's name, which may have a prefix."""
    return int(folder.name.rpartition("step-")[2])


def step_folders(parent: Path) -> list[Path]:
    """The step folders in `parent`, the oldest first."""
    return sorted(parent.glob(STEP_PATTERN))
