"""The pilot: what a run's first groups say about whether it can learn."""

import json
from dataclasses import asdict, dataclass, field

from appliance.health.causes import MOST, NEARLY_ALL, Cause, failing_part, flat_cause, obstacle
from appliance.health.sample import EpisodeStats
from appliance.recipe.schema import Recipe
from appliance.store.describe import duration

FORMAT = 1
GO = Cause("go", "", "", "")
_FEWEST_GROUPS = 4
# A failed episode is tried three times, and its task twice. So this is reached when about half the tasks fail.
_FAILED_TRIES = 0.85


@dataclass(frozen=True)
class PilotReport:
    verdict: str
    evidence: str
    key: str
    fix: str
    groups: int
    episodes: int
    endings: dict[str, int]
    solved_share: float
    mixed_share: float
    cut_off_share: float
    parse_failure_share: float
    reply_tokens: dict[str, int]
    context_tokens: dict[str, int]
    play_seconds: float
    """For the groups of one step."""
    train_seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    format: int = FORMAT

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    def lines(self) -> list[str]:
        spread = "median {median}, 95th percentile {p95}, most {most}".format_map
        training = "nothing was trained" if self.train_seconds is None else f"{duration(self.train_seconds)} to train"
        figures = [
            f"Played: {self.groups} groups, {self.episodes} scored episodes, {self.solved_share:.0%} solved",
            f"Endings: {', '.join(f'{count} {name}' for name, count in self.endings.items())}",
            f"Groups with mixed rewards: {self.mixed_share:.0%}",
            f"Episodes cut off unsolved: {self.cut_off_share:.0%}",
            f"Replies with a tool call that could not be read: {self.parse_failure_share:.0%}",
            f"Tokens in a reply: {spread(self.reply_tokens)}",
            f"Tokens in a conversation: {spread(self.context_tokens)}",
            f"Time for a step: {duration(self.play_seconds)} to play, {training}",
        ]
        verdict = f"Verdict: {self.verdict.replace('_', ' ')}. {self.evidence}".strip()
        notes = [f"Note: {note}" for note in self.notes]
        return [*(figures if self.endings else []), *notes, verdict, *[f"Fix: {self.fix}"] * bool(self.fix)]


def stored_report(text: object) -> PilotReport | None:
    values = json.loads(text) if isinstance(text, str) else {}
    return PilotReport(**values) if values.get("format") == FORMAT else None


def verdict(sample: EpisodeStats, recipe: Recipe) -> Cause | None:
    """None while a few equal groups could be bad luck, and more are needed."""
    if sample.failures.total() > _FAILED_TRIES * (sample.failures.total() + sample.episodes):
        return failing_part(sample)
    if sample.mixed:
        return GO
    if sample.groups >= recipe.health.pilot_groups:
        return flat_cause(sample, recipe)
    return obstacle(sample, recipe, NEARLY_ALL) if sample.groups >= _FEWEST_GROUPS else None


def report(cause: Cause, sample: EpisodeStats, recipe: Recipe, seconds: float) -> PilotReport:
    doubts = [obstacle(sample, recipe, MOST), failing_part(sample) if sample.failures else None] if cause == GO else []
    return PilotReport(
        *(cause.name, cause.evidence, cause.key, cause.fix, sample.groups, sample.episodes),
        endings=dict(sample.endings.most_common()),
        solved_share=sample.share(sample.solved),
        mixed_share=sample.mixed / max(1, sample.groups),
        cut_off_share=sample.share(sample.cut_off.total()),
        parse_failure_share=sample.malformed / max(1, sample.replies),
        reply_tokens=_spread(sample.reply_tokens),
        context_tokens=_spread(sample.context_tokens),
        play_seconds=seconds * min(1, recipe.train.groups / max(1, sample.groups)),
        notes=[f"{each.evidence} {each.fix}" for each in doubts if each],
    )


def _spread(values: list[int]) -> dict[str, int]:
    ordered = sorted(values) or [0]
    return {"median": ordered[len(ordered) // 2], "p95": ordered[len(ordered) * 95 // 100], "most": ordered[-1]}
