"""Finding the tasks of an evaluation that its run has trained on. They enter no held-out score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from appliance.errors import ApplianceError, UserError
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import Recipe
from appliance.records import Task
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.tasks.held_out import repeated_tasks, tasks_behind, trained_tasks
from appliance.tasks.overlap import Overlap, overlap_notes, overlaps
from appliance.tasks.spellings import split_name
from appliance.tasks.splits import task_sets


@dataclass(frozen=True)
class TrainingOverlap:
    """What an evaluation's tasks share with those of its run."""

    overlap: list[Overlap] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each task that is not scored."""
    notes: list[str] = field(default_factory=list)


def trained_among(tasks: Sequence[Task], recipe: Recipe, run: RunFolder) -> TrainingOverlap:
    """Return what `tasks` share with the run's training tasks: those of its recipe, and those of its history."""
    notes = []
    try:
        train = task_sets(load_recipe(str(run.recipe), ["eval.enabled=false"])).train
    except ApplianceError as error:
        train = []
        notes.append(f"Overlap is checked only with the tasks that {run.name} has already trained on. {error.cause}")
    try:
        history = trained_tasks(run)
    except UserError as damage:
        history = []
        notes.append(f"Overlap is not checked with the steps of {run.name}. {damage.cause}")
    repeated = repeated_tasks(train, [*history, *tasks_behind(recipe.model)], tasks)
    reasons = {match.task: f"It has the same {match.same} as the training task {match.trained}." for match in repeated}
    alike = overlaps(train, [task for task in tasks if task.id not in reasons])
    overlap = sorted([*repeated, *alike], key=lambda match: match.task)
    all_trained = len(repeated) == len(tasks)
    if _asks_for_training_tasks(recipe, all_trained):
        notes += [f"{text} This is no held-out score." for text in overlap_notes(overlap)]
        return TrainingOverlap(overlap=overlap, notes=notes)
    if all_trained:
        raise UserError(
            f"None of the {len(tasks)} tasks is held out from the run {run.name}. {overlap_notes(repeated)[0]}",
            "Choose other tasks. For a score on training tasks, set eval.split to tasks.split, with tasks.held_out=0.",
        )
    notes += [f"{text} They are set aside." for text in overlap_notes(repeated)]
    notes += overlap_notes(alike)
    return TrainingOverlap(overlap=overlap, left_out=reasons, notes=notes)


def leave_out(store: Writer, reasons: Mapping[str, str]) -> None:
    """Set tasks aside, with any episodes that were played before they were known to be trained on."""
    for task, reason in reasons.items():
        store.set_aside(task, reason)
    store.void_groups(store.groups_on(reasons))


def _asks_for_training_tasks(recipe: Recipe, all_trained: bool) -> bool:
    """Whether the user has named the training split itself."""
    if split_name(recipe.eval.split) != split_name(recipe.tasks.split):
        return False
    if not recipe.eval.source:
        return not recipe.tasks.held_out
    # Another data set may call its only split `train` too.
    return all_trained or recipe.eval.source == recipe.tasks.source
