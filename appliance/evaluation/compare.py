"""Comparing two scores task by task, to see whether one is really above the other."""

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
from appliance.evaluation.folder import FACT, all_evaluations, decode_description, evaluation_folder
from appliance.evaluation.migration import without_older_digests
from appliance.evaluation.results import count_samples, missing_samples, task_counts
from appliance.evaluation.statistics import Count, Estimate, gain, pass_at
from appliance.evaluation.task_digests import TaskDigests
from appliance.store.folder import RunFolder, all_runs, find_run
from appliance.store.reader import Reader
from appliance.utils.text import did_you_mean, one_line

_BUDGET_KEYS = ("agent.max_turns", "agent.max_turn_tokens", "agent.timeout", "model.context")


@dataclass(frozen=True)
class TaskScores:
    """The counts of each task in one evaluation, with the conditions under which they were made."""

    name: str
    counts: dict[str, Count]
    unscored: int
    conditions: Conditions
    digests: TaskDigests
    """It is empty if an older release stored the scores."""


@dataclass(frozen=True)
class ComparisonSide:
    """One of the two evaluations in a comparison, with its pass@1 on the tasks that they share."""

    name: str
    pass_at_1: Estimate | None


@dataclass(frozen=True)
class Comparison:
    """The paired comparison of evaluation B with evaluation A. The fields are the keys of `compare --json`."""

    a: ComparisonSide
    b: ComparisonSide
    difference: Estimate
    """B's pass@1 less A's."""
    verdict: str
    """`better`, `worse` or `unclear`, said of B."""
    better_on: list[str]
    worse_on: list[str]
    warnings: list[str]


def load_scores(first: str, second: str | None) -> tuple[TaskScores, TaskScores]:
    """Read the scores of two evaluations, runs or `RUN:STEP`s. One run alone gives its first and last evaluation."""
    if second is not None:
        return _read_scores(*_locate(first)), _read_scores(*_locate(second))
    folder, step = _locate(first)
    with Reader(folder) as reader:
        steps = [result.step for result in reader.evals()]
    if step is not None or len(steps) < 2:
        raise UserError(
            f"{one_line(first)} is not a run with two evaluations.",
            "Name two things to compare, or wait for its second evaluation.",
        )
    return _read_scores(folder, steps[0]), _read_scores(folder, steps[-1])


def compare_scores(a: TaskScores, b: TaskScores) -> Comparison:
    """Compare B with A, on the tasks that both have scored with the same content."""
    same_ids = a.counts.keys() & b.counts.keys()
    edited = sorted(task for task in same_ids if a.digests and b.digests and a.digests[task] != b.digests[task])
    shared = sorted(same_ids.difference(edited))
    if not shared:
        cause = f"{a.name} and {b.name} have no scored task in common."
        if edited:
            cause += f" The {len(edited)} with the same id differ in content, so their scores do not compare."
        raise UserError(cause, "Evaluate both on the same tasks, with `appliance eval`.")
    pairs = {task: (a.counts[task], b.counts[task]) for task in shared}
    difference = gain(pairs.values())
    changes = {task: gain([pair]).value for task, pair in pairs.items()}
    return Comparison(
        a=ComparisonSide(a.name, pass_at(1, (a.counts[task] for task in shared))),
        b=ComparisonSide(b.name, pass_at(1, (b.counts[task] for task in shared))),
        difference=difference,
        verdict=_verdict(difference),
        better_on=[task for task, change in changes.items() if change > 0],
        worse_on=[task for task, change in changes.items() if change < 0],
        warnings=_warnings(a, b, len(shared), edited),
    )


def _verdict(difference: Estimate) -> str:
    if difference.low > 0:
        return "better"
    if difference.high < 0:
        return "worse"
    return "unclear"


def _warnings(a: TaskScores, b: TaskScores, shared: int, edited: list[str]) -> list[str]:
    """Return a sentence for each thing besides the model in which the two evaluations differ."""
    if bool(a.digests) == bool(b.digests):
        keys = incomparable(a.conditions, b.conditions)
    else:
        keys = incomparable(without_older_digests(a.conditions), without_older_digests(b.conditions))
    warnings = []
    if edited:
        warnings.append(
            f"The tasks differ: {len(edited)} have the same id and other content, such as {one_line(edited[0])}. "
            f"Only the {shared} that are the same count."
        )
    elif shared < max(len(a.counts), len(b.counts)):
        warnings.append(
            f"The tasks differ: {a.name} has {len(a.counts)} and {b.name} has {len(b.counts)}. "
            f"Only the {shared} that they share count."
        )
    elif TASKS in keys and not a.digests:
        warnings.append("The tasks differ: those with scores have the same ids, but their sources were not the same.")
    if AGENT_CODE in keys and "agent.name" not in keys:
        warnings.append("The agent differs: its code has changed.")
    if SKILL in keys and "agent.skill" not in keys:
        warnings.append("The agent differs: its skill file has changed.")
    for key in keys:
        if "." in key:
            in_a = one_line(repr(a.conditions[key]))
            in_b = one_line(repr(b.conditions[key]))
            warnings.append(f"The {_topic_of(key)} differs: {key} is {in_a} against {in_b}.")
    for scores in (a, b):
        if scores.unscored:
            warnings.append(f"{scores.name} lacks a score for {scores.unscored} episodes.")
    return warnings


def _topic_of(key: str) -> str:
    """Return the word by which a warning names what a recipe key belongs to."""
    if key in _BUDGET_KEYS:
        return "budget"
    if key == "eval.temperature":
        return "temperature"
    table = key.partition(".")[0]
    return "set-up" if table == "model" else table


def _locate(word: str) -> tuple[RunFolder, int | None]:
    """Return the folder of the evaluation or run that `word` names, and the step if it is written `RUN:STEP`."""
    name = word
    step = None
    if with_step := re.fullmatch(r"(.+):([0-9]{1,9})", word):
        name = with_step[1]
        step = int(with_step[2])
    evaluations = all_evaluations()
    runs = [run.name for run in all_runs()]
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


def _read_scores(folder: RunFolder, step: int | None) -> TaskScores:
    with Reader(folder) as reader:
        fact = reader.get(FACT)
        if not fact or step is not None:
            return _read_run_scores(reader, step)
        description = decode_description(fact, folder)
        return TaskScores(
            name=folder.name,
            counts=task_counts(reader),
            unscored=count_samples(missing_samples(reader, description)),
            conditions=description.conditions,
            digests=reader.task_digests(0),
        )


def _read_run_scores(reader: Reader, step: int | None) -> TaskScores:
    """Read a run's evaluation of `step`, or its newest."""
    name = reader.folder.name
    evals = {result.step: result for result in reader.evals()}
    if not evals:
        raise UserError(f"The run {name} has no evaluation.", f"Make one: `appliance eval {name}`.")
    if step is None:
        step = max(evals)
    if step not in evals:
        raise UserError(
            f"The run {name} has no evaluation of step {step}.",
            f"Choose one of {', '.join(map(str, evals))}, or use `appliance eval {name} --step {step}`.",
        )
    return TaskScores(
        name=f"{name}:{step}",
        counts=task_counts(reader, step),
        unscored=evals[step].unscored,
        conditions=recorded_conditions(reader, step),
        digests=reader.task_digests(step),
    )
