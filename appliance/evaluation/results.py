"""From an evaluation's store to its result and its predictions. Nothing here plays an episode."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from appliance.evaluation.conditions import Conditions
from appliance.evaluation.folder import FORMAT, EvalDescription
from appliance.evaluation.statistics import Count, Estimate, pass_at
from appliance.store.folder import RunFolder
from appliance.store.queries import Queries
from appliance.tasks.overlap import Overlap
from appliance.utils.files import write_atomically

_FLAG_NOTES = {
    "turn_cut_off": "had a reply cut off at agent.max_turn_tokens",
    "malformed_call": "had a tool call that could not be read",
}
_ENDING_NOTES = {"context_limit": "filled model.context", "time_limit": "ran into agent.timeout"}
_WORTH_A_NOTE = 0.25


@dataclass(frozen=True)
class EvalResult:
    name: str
    folder: str
    model: str
    samples: int
    solved: int
    episodes: int
    """Those that have a score."""
    unscored: int
    pass_at: dict[str, Estimate]
    endings: dict[str, int]
    tasks: dict[str, Count]
    set_aside: dict[str, str]
    errors: dict[str, str]
    """For each task that lacks a sample, the last cause."""
    overlap: list[Overlap]
    predictions: list[str]
    notes: list[str]
    conditions: Conditions
    format: int = FORMAT


def missing_samples(store: Queries, description: EvalDescription) -> dict[str, list[int]]:
    """The numbers of the samples that each task still lacks. Tasks that are set aside lack none."""
    scored = {(episode.task, episode.rollout) for episode in store.scored_episodes()}
    samples = range(description.samples)
    lacking = {task: [each for each in samples if (task, each) not in scored] for task in description.tasks}
    aside = store.set_aside_reasons()
    return {task: each for task, each in lacking.items() if each and task not in aside}


def task_counts(store: Queries, step: int | None = None) -> dict[str, Count]:
    """Those of an evaluation's own store, or with `step` those of a run's evaluation."""
    return {task: Count(solved, scored) for task, (solved, scored) in store.eval_counts(step).items()}


def write_predictions(store: Queries, folder: RunFolder, description: EvalDescription) -> list[Path]:
    """SWE-bench takes one patch for each task, so each sample has a file."""
    (place := folder.path / "predictions").mkdir(exist_ok=True)
    paths = [place / f"sample-{sample + 1}.jsonl" for sample in range(description.samples)]
    for sample, path in enumerate(paths):
        rows = (
            # SWE-bench makes a folder of this name, so it is the evaluation's, which is safe for that.
            {"instance_id": task, "model_name_or_path": f"{folder.name}.{sample + 1}", "model_patch": patch}
            for task, patch in store.scored_patches(sample)
        )
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
    return paths


def result_of(
    store: Queries,
    folder: RunFolder,
    description: EvalDescription,
    unchecked: Mapping[str, str],
    overlap: list[Overlap],
    notes: Iterable[str],
) -> EvalResult:
    counts, missing = task_counts(store), missing_samples(store, description)
    sizes = sorted({description.samples, *(2**power for power in range(description.samples.bit_length()))})
    scored = store.scored_episodes()
    errors = store.last_infra_errors() | dict(unchecked)
    endings = Counter(episode.ending or "" for episode in scored)
    flags = Counter(flag for episode in scored for flag in episode.flags)
    limits = {note: flags[flag] for flag, note in _FLAG_NOTES.items()}
    limits |= {note: endings[ending] for ending, note in _ENDING_NOTES.items()}
    common = [f"{n} of {len(scored)} episodes {note}." for note, n in limits.items() if n > _WORTH_A_NOTE * len(scored)]
    return EvalResult(
        name=folder.name,
        folder=str(folder.path),
        model=description.model,
        samples=description.samples,
        solved=sum(each.solved for each in counts.values()),
        episodes=len(scored),
        unscored=sum(map(len, missing.values())),
        pass_at={str(k): found for k in sizes if (found := pass_at(k, counts.values()))},
        endings=dict(endings),
        tasks=counts,
        set_aside=store.set_aside_reasons(),
        errors={task: errors.get(task, "It was not played.") for task in missing},
        overlap=overlap,
        predictions=list(map(str, write_predictions(store, folder, description))),
        notes=[*notes, *common],
        conditions=description.conditions,
    )
