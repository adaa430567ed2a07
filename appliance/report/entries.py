"""What is reported: one entry for each step, evaluation and alert in a store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from appliance.records import Ending
from appliance.store.reader import Reader
from appliance.store.timeline import StoreRow, read_row, step_at, timeline
from appliance.store.views import AlertView, EpisodeView, EvalView, StepView
from appliance.utils.text import one_line, printable, without_credentials

RULE = "report"
"""That of the alerts about reporting itself, which are not reported."""
_SAMPLES_EVERY = 10
_PART_LENGTH, _TURNS_LENGTH = 2000, 8000


@dataclass(frozen=True)
class ReportEntry:
    step: int
    time: float
    figures: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    alert: str = ""
    """The rule, if this is an alert."""


def sources(reader: Reader) -> list[StoreRow]:
    """The rows to report, in the order in which they happened."""
    return timeline(reader, without_rule=RULE)


def entry(reader: Reader, source: StoreRow) -> ReportEntry:
    match read_row(reader, source):
        case StepView() as step:
            return _step(reader, step)
        case EvalView() as result:
            return _evaluation(reader, result)
        case AlertView() as alert:
            text = printable(without_credentials(f"{alert.rule}: {alert.message}"), _PART_LENGTH)
            return ReportEntry(step_at(reader, source.time), source.time, texts={"alerts": text}, alert=alert.rule)


def _step(reader: Reader, step: StepView) -> ReportEntry:
    episodes = reader.step_episodes("train", step.step)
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
        result.step, result.ended, figures, _samples(reader, "eval", reader.step_episodes("eval", result.step))
    )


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
