"""Where a run's files lie."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.recipe.schema import RUN_NAME
from appliance.utils.paths import home
from appliance.utils.step_folders import STEP_PATTERN, step_folders, step_name, step_of
from appliance.utils.text import nearest, one_line


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def store(self) -> Path:
        return self.path / "run.sqlite"

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    def create(self) -> bool:
        """Whether the folder is new."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self.path.mkdir()
                return True
        except OSError as error:
            fix = "Set APPLIANCE_HOME to a folder that you can write to."
            raise UserError(f"Cannot create {self.path}: {error.strerror}.", fix) from error
        return False

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        return step_folders(self.path / "checkpoints")

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint of `step` lies, if it is kept."""
        return self.path / "checkpoints" / step_name(step)

    def best(self) -> Path | None:
        """The checkpoint that scored highest on the held-out tasks."""
        return max(step_folders(self.path / "best"), default=None)

    def earlier_best(self) -> list[Path]:
        """The checkpoints that were the best until the conditions of the evaluation changed."""
        return sorted((self.path / "checkpoints").glob(f"earlier-best-{STEP_PATTERN}"))

    def kept_checkpoints(self) -> dict[int, Path]:
        """Every checkpoint that belongs to the run's history, by its step."""
        paths = [*self.earlier_best(), *filter(None, [self.best()]), *self.checkpoints()]
        return {step_of(path): path for path in sorted(paths, key=step_of)}

    def log(self, process: str) -> Path:
        return self.path / f"{process}.log"


def run_folder(name: str) -> RunFolder:
    return RunFolder(home() / "runs" / name)


def run_around(path: Path) -> RunFolder | None:
    """The run in whose folder `path` lies, such as its model or an export."""
    runs = (RunFolder(parent) for parent in path.resolve().parents)
    return next((run for run in runs if run.store.exists() and run.recipe.exists()), None)


def all_runs() -> list[RunFolder]:
    """The most recently started first. Each start writes the recipe anew."""
    runs = [RunFolder(store.parent) for store in (home() / "runs").glob("*/run.sqlite")]
    return sorted(runs, key=lambda run: run.recipe.stat().st_mtime_ns if run.recipe.exists() else 0, reverse=True)


def find_run(name: str | None) -> RunFolder:
    """The run with this name or in this folder, or else the latest."""
    if name and re.fullmatch(RUN_NAME, name) and run_folder(name).store.exists():
        return run_folder(name)
    if name and "/" in name and (elsewhere := RunFolder(Path(name).absolute())).store.exists():
        return elsewhere
    if name and re.fullmatch(RUN_NAME, name) and run_folder(name).kept_checkpoints():
        raise UserError(f"The run {name} has lost its store, {run_folder(name).store}.", "Restore it from a copy.")
    runs = all_runs()
    if not runs:
        raise UserError(f"There is no run in {home() / 'runs'}.", "Start one with `appliance up`.")
    if name:
        guess = nearest(name, [run.name for run in runs])
        raise UserError(f"There is no run {one_line(name)!r}. Did you mean {guess!r}?", "`appliance runs` lists them.")
    return runs[0]
