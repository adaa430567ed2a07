"""What is reported: one entry for each step, evaluation and alert in a store."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from appliance.records import Ending
from appliance.store.reader import Reader, view_of
from appliance.store.views import EpisodeView, EvalView, StepView
from appliance.utils.text import one_line, printable, without_credentials

RULE = "report"
"""That of the alerts about reporting itself, which are not reported."""
_SAMPLES_EVERY = 10
_PART_LENGTH, _TURNS_LENGTH = 2000, 8000
_INDEX = (
    "SELECT 'steps', id, ended, voided FROM steps ORDER BY id",
    "SELECT 'evals', id, ended, voided FROM evals ORDER BY id",
    f"SELECT 'alerts', id, time, 0 FROM alerts WHERE rule != '{RULE}' ORDER BY id",
)


@dataclass(frozen=True)
class StoreRow:
    """A row of the store."""

    table: str
    id: int
    time: float
    voided: bool = field(compare=False)


@dataclass(frozen=True)
class ReportEntry:
    step: int
    time: float
    figures: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    alert: str = ""
    """The rule, if this is an alert."""


def sources(reader: Reader) -> list[StoreRow]:
    """In the order in which they happened. The voided ones stay, so that each keeps its position for good."""
    with reader.db:
        reader.db.execute("BEGIN")
        tables = [[StoreRow(*row) for row in reader.db.execute(query)] for query in _INDEX]
    return list(heapq.merge(*tables, key=lambda source: source.time))


def entry(reader: Reader, source: StoreRow) -> ReportEntry:
    row = reader.db.execute(f"SELECT * FROM {source.table} WHERE id = ?", (source.id,)).fetchone()
    if source.table == "steps":
        return _step(reader, view_of(StepView, row, tasks=[]))
    if source.table == "evals":
        rate = row["solved"] / max(1, row["episodes"])
        return _evaluation(reader, view_of(EvalView, row, rate=rate, differs_in=""))
    query = "SELECT max(step) FROM steps WHERE NOT voided AND ended <= ?"
    step = reader.db.execute(query, (source.time,)).fetchone()[0] or 0
    text = printable(without_credentials(f"{row['rule']}: {row['message']}"), _PART_LENGTH)
    return ReportEntry(step, source.time, texts={"alerts": text}, alert=row["rule"])


def _step(reader: Reader, step: StepView) -> ReportEntry:
    episodes = _episodes(reader, "train", step.step)
    figures = {f"trainer/{name}": value for name, value in step.metrics.items()} | {
        "train/reward": step.reward,
        "train/episodes": step.episodes,
        "train/groups": step.groups,
        "train/mixed_groups": step.mixed_groups,
        "seconds/waiting": step.batched - step.began,
        "seconds/training": step.ended - step.batched,
        "seconds/step": step.ended - step.began,
    }
    if episodes:
        endings = Counter(each.ending for each in episodes)
        figures |= {f"endings/{each}": endings[each] / len(episodes) for each in Ending if each != Ending.CANCELLED}
        figures["train/turns"] = fmean(each.turns for each in episodes)
        figures["train/sampled_tokens"] = fmean(each.sampled_tokens for each in episodes)
        figures["seconds/episode"] = fmean((each.ended or each.began) - each.began for each in episodes)
    sampled = step.step == 1 or step.step % _SAMPLES_EVERY == 0
    return ReportEntry(step.step, step.ended, figures, _samples(reader, "train", episodes) if sampled else {})


def _evaluation(reader: Reader, result: EvalView) -> ReportEntry:
    figures = {f"eval/{name}": getattr(result, name) for name in ("rate", "solved", "episodes", "unscored")}
    figures["seconds/eval"] = result.ended - result.began
    return ReportEntry(
        result.step, result.ended, figures, _samples(reader, "eval", _episodes(reader, "eval", result.step))
    )


def _episodes(reader: Reader, kind: str, step: int) -> list[EpisodeView]:
    where = "WHERE step = ? AND kind = ? AND NOT voided AND ending != 'cancelled' ORDER BY e.id"
    return reader.episodes_where(where, step, kind)


def _samples(reader: Reader, kind: str, episodes: Sequence[EpisodeView]) -> dict[str, str]:
    ranked = sorted((each for each in episodes if each.reward is not None), key=lambda each: each.reward or 0)
    chosen = {"best": ranked[-1], "worst": ranked[0]} if ranked else {}
    return {f"samples/{kind}_{name}": _transcript(reader, episode) for name, episode in chosen.items()}


def _transcript(reader: Reader, episode: EpisodeView) -> str:
    said = []
    for turn in reader.turns(episode.id):
        said += [*((each.role, each.content) for each in turn.messages), ("model", turn.reply)]
    turns = "\n\n".join(f"[{one_line(role)}]\n{printable(text, _PART_LENGTH)}" for role, text in said)
    return (
        f"Episode {episode.id} of {one_line(episode.task)}: {episode.ending}, reward {episode.reward:g}\n\n"
        f"{printable(turns, _TURNS_LENGTH)}\n\n[patch]\n{printable(reader.body(episode.id).patch, _PART_LENGTH)}"
    )
