"""Choosing the tasks that a recipe trains on, and those that it holds out."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.errors import UserError
from appliance.recipe.loading import SHIPPED_TASKS
from appliance.recipe.schema import Recipe
from appliance.recipe.task_tables import TasksConfig
from appliance.records import Task
from appliance.tasks.held_out import repeated_tasks
from appliance.tasks.listing import summarize_refusals
from appliance.tasks.loading import TaskSource
from appliance.tasks.overlap import overlap_notes, overlaps
from appliance.tasks.selection import held_out_ids, match_globs, sample_tasks
from appliance.tasks.spellings import split_name
from appliance.tasks.starter.build import task_file
from appliance.utils.text import one_line


@dataclass(frozen=True)
class TaskSets:
    """A recipe's training tasks and held-out tasks, with notes on them for the user."""

    train: list[Task]
    held_out: list[Task]
    notes: list[str]


def on_hub(source: str) -> bool:
    """Return whether a recipe's source names a hub data set. Loading a recipe has made every local source absolute."""
    return bool(source) and source not in SHIPPED_TASKS and not os.path.isabs(source)


def task_sets(recipe: Recipe, trained: Sequence[Task] = ()) -> TaskSets:
    """Return the recipe's tasks. None is held out that repeats a training task, or one that was `trained` before."""
    settings = recipe.tasks
    notes: list[str] = []
    source = _open_source(settings.source, settings.format, settings.revision)
    train = source.require_split(settings.split, "tasks.split")
    by_split = recipe.eval.enabled and not recipe.eval.source and not settings.held_out
    held_out = source.tasks(recipe.eval.split) if by_split else []
    if by_split and not held_out:
        notes.append(
            f'No task has "split": "{recipe.eval.split}" and eval.source is not set, so nothing is evaluated. '
            f"The splits are: {one_line(', '.join(source.splits()), 600)}. tasks.held_out sets tasks aside for it."
        )
    notes += _refusal_notes(source) + _other_split_notes(settings.source, source, recipe)
    # The other splits' files are not fetched for this.
    notes += _unmatched_notes(settings, train + held_out if source.split_by_file else source.tasks())
    train, held_out = _apply_filters(settings, train, held_out, notes)
    if settings.held_out:
        train, held_out = _split_off_held_out(settings, train)
    if recipe.eval.enabled and recipe.eval.source:
        held_out, eval_notes = eval_source_tasks(recipe)
        notes += [note for note in eval_notes if note not in notes]
    train = sample_tasks(train, settings.limit)
    held_out = sample_tasks(held_out, recipe.eval.limit) if recipe.eval.enabled else []
    if repeated := repeated_tasks(train, trained, held_out):
        left_out = {overlap.task for overlap in repeated}
        held_out = [task for task in held_out if task.id not in left_out]
        outcome = f"which leaves {len(held_out)}" if held_out else "so nothing is evaluated"
        notes += [f"{text} They are not held out, {outcome}." for text in overlap_notes(repeated)]
    return TaskSets(train, held_out, notes + overlap_notes(overlaps(train, held_out)))


def evaluation_tasks(recipe: Recipe) -> tuple[list[Task], list[str]]:
    """Return the held-out tasks alone, whatever `eval.enabled` says, and notes. They need no training split."""
    settings = recipe.tasks
    if recipe.eval.source:
        tasks, notes = eval_source_tasks(recipe)
    else:
        source = _open_source(settings.source, settings.format, settings.revision)
        if settings.held_out:
            tasks = source.require_split(settings.split, "tasks.split")
        else:
            settings = settings.model_copy(update={"split": recipe.eval.split})
            tasks = source.require_split(recipe.eval.split, "eval.split")
        tasks, _ = _apply_filters(settings, tasks, held_out=[], notes=[])
        if settings.held_out:
            _, tasks = _split_off_held_out(settings, tasks)
        notes = _refusal_notes(source) + _other_split_notes(settings.source, source, recipe)
    return sample_tasks(tasks, recipe.eval.limit), notes


def eval_source_tasks(recipe: Recipe) -> tuple[list[Task], list[str]]:
    """Return the tasks of `eval.source`, and notes on them."""
    source = _open_source(recipe.eval.source, recipe.tasks.format, recipe.eval.revision)
    if source.split_by_file and len(source.splits()) > 1:
        tasks = source.require_split(recipe.eval.split, "eval.split")
    else:
        tasks = source.tasks(recipe.eval.split)
    if not tasks:
        # A source that is given only for evaluation need not label its rows.
        return source.tasks(), _refusal_notes(source)
    return tasks, _refusal_notes(source) + _other_split_notes(recipe.eval.source, source, recipe)


def _open_source(source: str, format_name: str, revision: str) -> TaskSource:
    return TaskSource(source if on_hub(source) else task_file(source), format_name, revision)


def _refusal_notes(source: TaskSource) -> list[str]:
    if not source.refusals:
        return []
    reasons = summarize_refusals(source.refusals).replace("\n", " ")
    return [
        f"Set aside {len(source.refusals)} of the rows of {source.name}; `appliance tasks show` names each. {reasons}"
    ]


def _other_split_notes(name: str, source: TaskSource, recipe: Recipe) -> list[str]:
    """Return a note on the rows whose split the recipe does not name, so that none is dropped in silence."""
    if name in SHIPPED_TASKS:
        return []
    named = {split_name(recipe.tasks.split), split_name(recipe.eval.split)}
    others = [split for split in source.splits() if split_name(split) not in named]
    if not others:
        return []
    if source.split_by_file:
        # To count their rows, the files would have to be fetched and read.
        unused = f"The files of these splits of {source.name} are not used: {one_line(', '.join(others), 600)}."
    else:
        counts = Counter(task.split for task in source.tasks() if task.split in others)
        counts_text = one_line(", ".join(f"{count} in {split!r}" for split, count in counts.most_common()), 600)
        unused = f"{counts.total()} of the rows of {source.name} are in another split, and are not used: {counts_text}."
    return [f"{unused} tasks.split is {recipe.tasks.split!r}, and eval.split is {recipe.eval.split!r}."]


def _unmatched_notes(settings: TasksConfig, tasks: list[Task]) -> list[str]:
    """Return a note on the globs of `tasks.include`, and one on those of `tasks.exclude`, that match no task."""
    notes = []
    for key, globs in (("include", settings.include), ("exclude", settings.exclude)):
        _, unmatched = match_globs(tasks, globs)
        if unmatched:
            notes.append(f"In tasks.{key}, no task's id or repository matches: {one_line(', '.join(unmatched))}.")
    return notes


def _apply_filters(
    settings: TasksConfig, train: list[Task], held_out: list[Task], notes: list[str]
) -> tuple[list[Task], list[Task]]:
    """Return both lists as `tasks.include` and `tasks.exclude` leave them, and add to `notes`."""
    tasks = train + held_out
    included, _ = match_globs(tasks, settings.include)
    excluded, _ = match_globs(tasks, settings.exclude)
    kept = (included if settings.include else {task.id for task in tasks}) - excluded
    kept_train = [task for task in train if task.id in kept]
    kept_held_out = [task for task in held_out if task.id in kept]
    if not kept_train:
        raise UserError(
            f"tasks.include and tasks.exclude leave none of the {len(train)} tasks of the split {settings.split!r}.",
            f"Give globs that match a whole id or repository, such as {train[0].repo or train[0].id}.",
        )
    if held_out and not kept_held_out:
        notes.append("tasks.include and tasks.exclude leave no task of eval.split, so nothing is evaluated.")
    return kept_train, kept_held_out


def _split_off_held_out(settings: TasksConfig, tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    if settings.held_out >= len(tasks):
        cause = f"tasks.held_out = {settings.held_out} leaves none of the {len(tasks)} tasks to train on."
        raise UserError(cause, "Lower it.")
    ids = held_out_ids(tasks, settings.held_out, settings.held_out_seed)
    return [task for task in tasks if task.id not in ids], [task for task in tasks if task.id in ids]
