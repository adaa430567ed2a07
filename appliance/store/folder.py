"""A run's folder: where its files lie, and how a run is found by its name."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.recipe.schema import RUN_NAME
from appliance.utils.paths import home
from appliance.utils.step_folders import STEP_PATTERN, step_folders, step_name, step_of
from appliance.utils.text import closest_match, one_line


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run or an evaluation, with the paths of the files in it."""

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
        """Create the folder unless it exists, and return whether it is new."""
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
        """Return the folders in `checkpoints/` that a resume can go on from, the oldest first."""
        return step_folders(self.path / "checkpoints")

    def checkpoint(self, step: int) -> Path:
        """Return the path of the checkpoint of `step`, which need not exist."""
        return self.path / "checkpoints" / step_name(step)

    def best(self) -> Path | None:
        """Return the checkpoint that scored highest on the held-out tasks."""
        return max(step_folders(self.path / "best"), default=None)

    def earlier_best(self) -> list[Path]:
        """Return the checkpoints that were the best until the conditions of the evaluation changed."""
        return sorted((self.path / "checkpoints").glob(f"earlier-best-{STEP_PATTERN}"))

    def kept_checkpoints(self) -> dict[int, Path]:
        """Return every checkpoint that belongs to the run's history, by its step."""
        paths = self.earlier_best()
        if best := self.best():
            paths.append(best)
        paths += self.checkpoints()
        return {step_of(path): path for path in sorted(paths, key=step_of)}

    def log(self, process: str) -> Path:
        return self.path / f"{process}.log"


def run_folder(name: str) -> RunFolder:
    return RunFolder(home() / "runs" / name)


def enclosing_run(path: Path) -> RunFolder | None:
    """Return the run in whose folder `path` lies, such as its model or an export."""
    runs = (RunFolder(parent) for parent in path.resolve().parents)
    return next((run for run in runs if run.store.exists() and run.recipe.exists()), None)


def all_runs() -> list[RunFolder]:
    """Return all runs, the most recently started first. Each start writes the recipe anew, so its time shows that."""
    runs = [RunFolder(store.parent) for store in (home() / "runs").glob("*/run.sqlite")]
    return sorted(runs, key=lambda run: run.recipe.stat().st_mtime_ns if run.recipe.exists() else 0, reverse=True)


def find_run(name: str | None) -> RunFolder:
    """Return the run with this name or in this folder. Without a name, return the latest."""
    if name and re.fullmatch(RUN_NAME, name):
        folder = run_folder(name)
        if folder.store.exists():
            return folder
        if folder.kept_checkpoints():
            raise UserError(f"The run {name} has lost its store, {folder.store}.", "Restore it from a copy.")
    elif name and "/" in name:
        folder = RunFolder(Path(name).absolute())
        if folder.store.exists():
            return folder
    runs = all_runs()
    if not runs:
        raise UserError(f"There is no run in {home() / 'runs'}.", "Start one with `appliance up`.")
    if name:
        guess = closest_match(name, [run.name for run in runs])
        raise UserError(f"There is no run {one_line(name)!r}. Did you mean {guess!r}?", "`appliance runs` lists them.")
    return runs[0]
