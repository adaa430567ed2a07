"""Writes a gym's task file and recipe from its journals, and sums it up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.gym.build.folder import GymFolder, GymProject
from appliance.gym.build.recipe import few_easy_tasks, recipe_text
from appliance.gym.build.splits import UNSEEN, splits
from appliance.gym.build.validator import Row


@dataclass(frozen=True)
class ProjectSummary:
    name: str
    tasks: int
    install_command: str
    test_command: str
    passing_tests: int


@dataclass(frozen=True)
class Gym:
    """What a build has made."""

    task_file: str
    recipe: str
    tasks: int
    held_out: int
    """The tasks in held-out functions of the projects that are trained on."""
    unseen: int
    """The tasks of the projects that are held out whole."""
    functions: int
    origins: dict[str, int]
    kinds: dict[str, int]
    left_out: dict[str, int]
    install_command: str
    test_command: str
    """These two are the first project's."""
    passing_tests: int
    projects: list[ProjectSummary]
    notes: list[str]


def write_gym(folder: GymFolder, parts: Sequence[GymProject], sandbox: Sequence[str]) -> Gym:
    """At least one part must have a task."""
    rows = [row for part in parts for row in _rows(part)]
    notes = []
    projects = []
    for part in parts:
        if survey := part.journal.survey:
            name = part.project.name
            notes += [f"{name}: {note}" if len(parts) > 1 else note for note in survey.notes]
            tasks = len(part.journal.rows())
            projects.append(ProjectSummary(name, tasks, survey.install, survey.command, len(survey.passing)))
    if earlier := folder.keep_earlier_recipe():
        notes.append(f"The recipe now suits the machine that trains. The one from before is {earlier}.")
    if not folder.write(rows, recipe_text(folder.tasks, rows, sandbox)):
        notes.append(f"You have edited {folder.recipe}, so it stays. The new one is {folder.files / 'recipe.toml'}.")
    counts = Counter(row["split"] for row in rows)
    if not counts["test"]:
        notes.append("No task is held out: too few functions have one. To evaluate all the same, set tasks.held_out.")
    if unproven := sum("example" not in row for row in rows):
        notes.append(
            f"An earlier release made {unproven} of the tasks. They are kept as they are, so their examples may not "
            "run. To have every example proven, build with another --out."
        )
    if advice := few_easy_tasks(folder.tasks, rows):
        notes.append(advice)
    return Gym(
        task_file=str(folder.tasks),
        recipe=str(folder.recipe),
        tasks=len(rows),
        held_out=counts["test"],
        unseen=counts[UNSEEN],
        functions=len({(row["repo"], name) for row in rows for name in row["functions"]}),
        origins=dict(Counter(row["origin"] for row in rows)),
        kinds=dict(Counter(row["bug"] for row in rows).most_common()),
        left_out=left_out(parts),
        install_command=projects[0].install_command,
        test_command=projects[0].test_command,
        passing_tests=sum(each.passing_tests for each in projects),
        projects=projects,
        notes=notes,
    )


def left_out(parts: Sequence[GymProject]) -> dict[str, int]:
    """How many candidates made no task, by reason."""
    reasons = Counter(each.reason for part in parts for each in part.journal.outcomes.values() if each.reason)
    return dict(reasons.most_common())


def _rows(part: GymProject) -> list[Row]:
    rows = sorted(part.journal.rows(), key=lambda row: row["instance_id"])
    sides = [UNSEEN] * len(rows) if part.held_out else splits([row["functions"] for row in rows])
    return [row | {"split": side} for row, side in zip(rows, sides, strict=True)]
