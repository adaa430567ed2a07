"""Where a gym lies: its task file, its recipe, and a folder with each project's copy and journal."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from appliance.errors import UserError
from appliance.gym.build.journal import Journal
from appliance.gym.build.project import Project
from appliance.recipe.loading import AUTO
from appliance.store.resumable import ResumableFolder
from appliance.utils.files import new_folder, remove_tree, write_atomically
from appliance.utils.paths import home

_JOURNAL = "journal.jsonl"
_HOLD_OUT = "--hold-out"

Conditions = dict[str, object]
"""What a project's tasks depend on. A build goes on only under the same."""


@dataclass(frozen=True)
class GymProject:
    """One project of a gym."""

    project: Project
    repo: Path
    journal: Journal

    @property
    def held_out(self) -> bool:
        return _HOLD_OUT in self.journal.conditions


@dataclass(frozen=True)
class GymFolder:
    tasks: Path

    @property
    def recipe(self) -> Path:
        return self.tasks.with_suffix(".toml")

    @property
    def files(self) -> Path:
        return self.tasks.with_suffix(".files")

    @property
    def resumable(self) -> ResumableFolder:
        return ResumableFolder(self.files, f"The build of {self.tasks}")

    def places(self) -> list[Path]:
        """The folders that hold a journal. A gym that began with one project has that one at the top."""
        return [path.parent for pattern in (_JOURNAL, f"projects/*/{_JOURNAL}") for path in self.files.glob(pattern)]

    def keep_earlier_recipe(self) -> Path | None:
        """Copy an unedited recipe that an earlier release fixed to one machine, before `write` replaces it."""
        last = self.files / "recipe.toml"
        if not (last.exists() and self.recipe.exists()) or last.read_bytes() != self.recipe.read_bytes():
            return None
        copy = self.tasks.with_suffix(".earlier.toml")
        if f'extends = "{AUTO}"' in last.read_text() or copy.exists():
            return None
        write_atomically(copy, last.read_text())
        return copy

    def write(self, rows: Sequence[dict[str, Any]], recipe: str) -> bool:
        """Whether the recipe was written too. One that the user has edited stays."""
        write_atomically(self.tasks, "".join(json.dumps(row) + "\n" for row in rows))
        last = self.files / "recipe.toml"
        if self.recipe.exists() and not (last.exists() and last.read_bytes() == self.recipe.read_bytes()):
            write_atomically(last, recipe)
            return self.recipe.read_bytes() == last.read_bytes()
        for path in (self.recipe, last):
            write_atomically(path, recipe)
        return True


def conditions_of(project: Project, install: str | None, test: str, held_out: bool) -> Conditions:
    conditions: Conditions = {"the project": project.digest, "--install": install, "--test": test}
    return conditions | {_HOLD_OUT: True} if held_out else conditions


def gym_folder(out: Path | None, projects: Mapping[Project, Conditions]) -> GymFolder:
    if out is None:
        digest = hashlib.sha256("".join(sorted(map(repr, projects.values()))).encode()).hexdigest()[:8]
        name = min(project.name for project in projects) + (f"-and-{len(projects) - 1}" if len(projects) > 1 else "")
        return GymFolder(home() / "gyms" / f"{name}-{digest}" / "tasks.jsonl")
    if out.suffix != ".jsonl" or out.is_dir():
        raise UserError(f"--out {out} is not the name of a task file.", "End it in .jsonl, as in my-gym/tasks.jsonl.")
    if any(out.resolve().is_relative_to(project.folder) for project in projects):
        raise UserError(
            f"--out {out} lies in the project, which is never changed.", "Give a place outside it, or none."
        )
    return GymFolder(Path(os.path.abspath(out)))


@contextmanager
def open_gym(folder: GymFolder, projects: Mapping[Project, Conditions]) -> Iterator[list[GymProject]]:
    """Lock the gym, and give each project its copy and its journal."""
    taken = [each for each in (folder.tasks, folder.recipe) if each.exists()]
    taken += [folder.files] if folder.files.exists() and not (folder.files / "lock").exists() else []
    if taken and not folder.places():
        raise UserError(f"{taken[0]} exists already.", "Give another --out. A build overwrites nothing of yours.")
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.resumable.claim())
        except OSError as error:
            raise UserError(f"Cannot create {folder.files}: {error.strerror}.", "Give another --out.") from error
        places = _places(folder, list(projects))
        yield [_part(folder, places[project], project, conditions) for project, conditions in projects.items()]


def _places(folder: GymFolder, projects: Sequence[Project]) -> dict[Project, Path]:
    """Where each project lies. One that has tasks here must be among them, or the task file would lose those."""
    places = {project: folder.files / "projects" / project.name for project in projects}
    journals = {place: Journal(place / _JOURNAL) for place in folder.places()}
    filled = {place: journal for place, journal in journals.items() if journal.rows()}
    if len(projects) == 1 and filled.keys() <= {folder.files}:
        return {projects[0]: folder.files}
    for place, journal in filled.items():
        name = journal.rows()[0]["repo"]
        same = [each for each in projects if each.name == name or each.digest == journal.conditions["the project"]]
        if not same:
            raise UserError(
                f"{folder.tasks} has tasks of {name}, which this command does not name.",
                "Name every project of the gym, or give another --out.",
            )
        places[same[0]] = place
    return places


def _part(folder: GymFolder, place: Path, project: Project, conditions: Conditions) -> GymProject:
    journal = Journal(place / _JOURNAL)
    changed = [key for key in conditions | journal.conditions if journal.conditions.get(key) != conditions.get(key)]
    if journal.rows():
        folder.resumable.refuse_changes(
            [f"{condition} ({project.name})" for condition in changed],
            f"Give another --out. Or remove {folder.files} and the two files beside it, if no run needs them.",
        )
    repo = place / "repo"
    if changed or not repo.is_dir():
        place.mkdir(parents=True, exist_ok=True)
        remove_tree(repo)
        with new_folder(repo) as new:
            shutil.copytree(project.copy, new, symlinks=True, dirs_exist_ok=True)
    # A build that found nothing is tried afresh, since its cause may have been put right.
    only_waiting = not changed and journal.survey and journal.survey.lines and not journal.outcomes
    if not journal.rows() and not only_waiting:
        journal.begin(conditions)
    return GymProject(project, repo, journal)
