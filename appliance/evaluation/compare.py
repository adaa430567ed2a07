"""Whether one score is really above another, task by task."""

import re
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.evaluation.conditions import (
    AGENT_CODE,
    SKILL,
    TASKS,
    Conditions,
    incomparable,
    recorded_conditions,
)
from appliance.evaluation.folder import FACT, all_evaluations, description_in, evaluation_folder
from appliance.evaluation.migration import without_older_digests
from appliance.evaluation.results import missing_samples, task_counts
from appliance.evaluation.statistics import Count, Estimate, gain, pass_at
from appliance.evaluation.task_digests import TaskDigests
from appliance.store.folder import RunFolder, all_runs, find_run
from appliance.store.reader import Reader
from appliance.utils.text import did_you_mean, one_line

_BUDGET = ("agent.max_turns", "agent.max_turn_tokens", "agent.timeout", "model.context")


@dataclass(frozen=True)
class Scores:
    name: str
    counts: dict[str, Count]
    unscored: int
    conditions: Conditions
    digests: TaskDigests
    """It is empty if an older release stored the scores."""


@dataclass(frozen=True)
class Side:
    name: str
    pass_at_1: Estimate | None
    """On the shared tasks."""


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    difference: Estimate
    """B less A."""
    verdict: str
    """`better`, `worse` or `unclear`, said of B."""
    better_on: list[str]
    worse_on: list[str]
    warnings: list[str]


def load_scores(first: str, second: str | None) -> tuple[Scores, Scores]:
    if second is not None:
        return _scores(*_found(first)), _scores(*_found(second))
    folder, step = _found(first)
    with Reader(folder) as reader:
        steps = [each.step for each in reader.evals()]
    if step is not None or len(steps) < 2:
        raise UserError(f"{one_line(first)} is not a run with two evaluations.", "Name two things to compare.")
    return _scores(folder, steps[0]), _scores(folder, steps[-1])


def compare_scores(a: Scores, b: Scores) -> Comparison:
    """B against A, on the tasks that both have scored with the same content."""
    same_ids = a.counts.keys() & b.counts.keys()
    edited = sorted(task for task in same_ids if a.digests and b.digests and a.digests[task] != b.digests[task])
    if not (shared := sorted(same_ids.difference(edited))):
        cause = f"{a.name} and {b.name} have no scored task in common."
        if edited:
            cause += f" The {len(edited)} with the same id differ in content, so their scores do not compare."
        raise UserError(cause, "Evaluate both on the same tasks, with `appliance eval`.")
    pairs = {task: (a.counts[task], b.counts[task]) for task in shared}
    difference = gain(pairs.values())
    changes = {task: gain([pair]).value for task, pair in pairs.items()}
    return Comparison(
        Side(a.name, pass_at(1, (a.counts[task] for task in shared))),
        Side(b.name, pass_at(1, (b.counts[task] for task in shared))),
        difference,
        "better" if difference.low > 0 else "worse" if difference.high < 0 else "unclear",
        [task for task, change in changes.items() if change > 0],
        [task for task, change in changes.items() if change < 0],
        _warnings(a, b, len(shared), edited),
    )


def _warnings(a: Scores, b: Scores, shared: int, edited: list[str]) -> list[str]:
    found = []
    if bool(a.digests) == bool(b.digests):
        keys = incomparable(a.conditions, b.conditions)
    else:
        keys = incomparable(without_older_digests(a.conditions), without_older_digests(b.conditions))
    if edited:
        found.append(
            f"The tasks differ: {len(edited)} have the same id and other content, such as {one_line(edited[0])}. "
            f"Only the {shared} that are the same count."
        )
    elif shared < max(len(a.counts), len(b.counts)):
        found.append(
            f"The tasks differ: {a.name} has {len(a.counts)} and {b.name} has {len(b.counts)}. "
            f"Only the {shared} that they share count."
        )
    elif TASKS in keys and not a.digests:
        found.append("The tasks differ: those with scores have the same ids, but their sources were not the same.")
    if AGENT_CODE in keys and "agent.name" not in keys:
        found.append("The agent differs: its code has changed.")
    if SKILL in keys and "agent.skill" not in keys:
        found.append("The agent differs: its skill file has changed.")
    for key in (each for each in keys if "." in each):
        kind = "budget" if key in _BUDGET else "temperature" if key == "eval.temperature" else key.partition(".")[0]
        old, new = (one_line(repr(each.conditions[key])) for each in (a, b))
        found.append(f"The {'set-up' if kind == 'model' else kind} differs: {key} is {old} against {new}.")
    return found + [f"{each.name} lacks a score for {each.unscored} episodes." for each in (a, b) if each.unscored]


def _found(word: str) -> tuple[RunFolder, int | None]:
    stepped = re.fullmatch(r"(.+):([0-9]{1,9})", word)
    name, step = (stepped[1], int(stepped[2])) if stepped else (word, None)
    evaluations, runs = all_evaluations(), [run.name for run in all_runs()]
    if name in evaluations and step is None:
        if name in runs:
            raise UserError(f"{name} is both an evaluation and a run.", "Give its folder, or write RUN:STEP.")
        return evaluation_folder(name), None
    if name in runs or ("/" in name and RunFolder(Path(name)).store.exists()):
        return find_run(name), step
    raise UserError(
        f"There is no evaluation or run {one_line(word)!r}.{did_you_mean(name, [*evaluations, *runs])}",
        f"`appliance runs` lists the runs. The evaluations are: {one_line(', '.join(evaluations), 2000) or 'none'}.",
    )


def _scores(folder: RunFolder, step: int | None) -> Scores:
    with Reader(folder) as reader:
        if (fact := reader.get(FACT)) and step is None:
            description = description_in(fact, folder)
            unscored = sum(map(len, missing_samples(reader, description).values()))
            return Scores(folder.name, task_counts(reader), unscored, description.conditions, reader.task_digests(0))
        if not (evals := {each.step: each for each in reader.evals()}):
            raise UserError(f"The run {folder.name} has no evaluation.", f"Make one: `appliance eval {folder.name}`.")
        if (step := max(evals) if step is None else step) not in evals:
            raise UserError(
                f"The run {folder.name} has no evaluation of step {step}.",
                f"Choose one of {', '.join(map(str, evals))}, or use `appliance eval {folder.name} --step {step}`.",
            )
        conditions = recorded_conditions(reader, step)
        counts = task_counts(reader, step)
        return Scores(f"{folder.name}:{step}", counts, evals[step].unscored, conditions, reader.task_digests(step))
