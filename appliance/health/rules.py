"""The rules that watch a run. Each is a function from figures to a finding, or to nothing if all is well."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, median

from appliance.health.causes import NEARLY_ALL, failing_part, flat_cause, obstacle, raising, setting
from appliance.health.sample import EpisodeStats
from appliance.recipe.schema import Recipe
from appliance.sandbox.images.sizes import size_text
from appliance.store.describe import duration
from appliance.store.views import EvalView, StepView

Steps = Sequence[StepView]
SampleOf = Callable[[Steps], EpisodeStats]
_WINDOW = 3
_FLAT_GROUPS, _HOPELESS_GROUPS, _BY_CHANCE = 32, 96, 1e-5
_STALL_SECONDS, _STALL_FACTOR = 600, 5


@dataclass(frozen=True)
class Finding:
    rule: str
    evidence: str
    fix: str
    pause: bool = False
    """Only where going on is certainly useless or unsafe."""


def no_signal(steps: Steps, since: int, recipe: Recipe, sample_of: SampleOf) -> Finding | None:
    """Steps up to `since` do not count: someone has seen them, and resumed."""
    flat = list(takewhile(lambda step: not step.trained_groups, reversed(steps)))[::-1]
    before, flat = steps[: len(steps) - len(flat)][-20:], [step for step in flat if step.step > since]
    groups = sum(step.groups for step in flat)
    if len(flat) < _WINDOW and groups < _FLAT_GROUPS:
        return None
    unlikely = not before or groups >= _HOPELESS_GROUPS or _chance_of_streak(groups, before) <= _BY_CHANCE
    sample = sample_of(flat[-_FLAT_GROUPS:])
    # A few equal groups prove little, unless something plainly stands in the way.
    blocked = obstacle(sample, recipe, NEARLY_ALL if before else 0.75) is not None
    if groups < _FLAT_GROUPS and not (blocked and unlikely):
        return None
    cause = flat_cause(sample, recipe)
    evidence = f"The run is learning nothing: none of the {groups} groups of {_named(flat)} gave a gradient."
    return Finding("no_signal", f"{evidence} {cause.evidence}", cause.fix, pause=blocked or unlikely)


def rising_truncation(steps: Steps, recipe: Recipe, sample_of: SampleOf) -> Finding | None:
    early, late = _ends([step for step in steps if "cut_off" in step.metrics])
    if not late or not _has_risen(_share(early, "cut_off"), _share(late, "cut_off"), by=0.2):
        return None
    ((key, _),) = sample_of(late).cut_off.most_common(1)
    evidence = (
        f"{_share(late, 'cut_off')[0]:.0%} of the episodes of {_named(late)} were cut off unsolved, against "
        f"{_share(early, 'cut_off')[0]:.0%} in {_named(early)}. Most met {setting(recipe, key)}."
    )
    return Finding("truncation", evidence, raising(recipe, key))


def infrastructure_errors(recent: EpisodeStats) -> Finding | None:
    if (failed := recent.failures.total()) < 5 or failed <= 0.05 * (failed + recent.episodes):
        return None
    cause = failing_part(recent)
    return Finding("infra_errors", f"Episodes are being lost, and get no reward. {cause.evidence}", cause.fix)


def logprob_drift(steps: Steps) -> Finding | None:
    measured = [step for step in steps if "logprob_gap" in step.metrics]
    what = "The sampler's and the trainer's logprobs differ by"
    if measured and measured[-1] is steps[-1]:
        last = measured[-1].metrics
        if last["logprob_gap"] > 0.5 and not last.get("staleness"):
            evidence = f"{what} {last['logprob_gap']:.2g} nats a token in {_named(steps[-1:])}, on the same weights."
            fix = "They do not compute the same model. Check it with `appliance doctor --full`, and any slime.flags."
            return Finding("logprob_drift", evidence, fix, pause=True)
    if len(late := measured[-_WINDOW:]) < _WINDOW or late[-1] is not steps[-1]:
        return None
    now, early = _mean(late, "logprob_gap"), _ends(measured)[0]
    if now <= 0.5 and not (early and now > max(0.1, 3 * _mean(early, "logprob_gap"))):
        return None
    against = f", against {_mean(early, 'logprob_gap'):.2g} in {_named(early)}" if early else ""
    fix = "Lower train.max_staleness or train.lr. With train.max_staleness = 0, the gap should vanish."
    hopeless = all(step.metrics["logprob_gap"] > 2 for step in late)
    return Finding("logprob_drift", f"{what} {now:.2g} nats a token in {_named(late)}{against}.", fix, pause=hopeless)


def non_finite(step: int, metrics: dict[str, float], recipe: Recipe) -> Finding | None:
    if not (names := [name for name in ("loss", "grad_norm") if not math.isfinite(metrics.get(name, 0))]):
        return None
    evidence = (
        f"In step {step}, {names[0]} was not finite. That update is discarded, with all since the last checkpoint."
    )
    return Finding("non_finite", evidence, f"Lower {setting(recipe, 'train.lr')}.", pause=True)


def collapsing_entropy(steps: Steps) -> Finding | None:
    early, late = _ends([step for step in steps if "entropy" in step.metrics])
    if not late or (now := _mean(late, "entropy")) >= (then := _mean(early, "entropy")) / 5:
        return None
    evidence = f"Entropy has fallen from {then:.2g} nats a token in {_named(early)} to {now:.2g} in {_named(late)}."
    fix = "The episodes of a group will soon be alike. Lower train.lr, or raise train.clip_high or train.kl."
    return Finding("entropy", evidence, fix)


def held_out_flat(steps: Steps, evals: Sequence[EvalView]) -> Finding | None:
    if len(evals) < 2:
        return None
    first, last = evals[0], evals[-1]
    early, late = _ends([step for step in steps if first.step < step.step <= last.step], longest=10)
    # The episodes of a group are no independent trials, so groups are counted.
    rewards = [
        (fmean(step.reward for step in each), sum(step.groups for step in each)) for each in (early, late) if each
    ]
    if not late or not _has_risen(rewards[0], rewards[1], by=0.15):
        return None
    rise, gain = rewards[1][0] - rewards[0][0], last.rate - first.rate
    if gain > rise / 4 or gain + 2 * _error((first.rate, first.episodes), (last.rate, last.episodes)) > rise:
        return None
    evidence = (
        f"The training reward rose from {rewards[0][0]:.2f} to {rewards[1][0]:.2f}, while the held-out score went "
        f"from {first.rate:.0%} at step {first.step} to {last.rate:.0%} at step {last.step}."
    )
    fix = "Read some solved episodes: the model may be memorising tasks or gaming their tests. Widen tasks.source."
    return Finding("held_out_flat", evidence, fix)


def touching_tests(steps: Steps) -> Finding | None:
    late = [step for step in steps[-_WINDOW:] if "touched_tests" in step.metrics]
    share, episodes = _share(late, "touched_tests")
    if share < 0.1 or share * episodes < 5:
        return None
    evidence = f"{share:.0%} of the patches of {_named(late)} changed tests or how they run. The grader undid that."
    fix = (
        f"Read them with `appliance episodes --step {late[-1].step}`, and leave inviting tasks out with tasks.exclude."
    )
    return Finding("touches_tests", evidence, fix)


def stalled(activity: str, seconds: float, usual: Sequence[float], unknown: float) -> Finding | None:
    """`usual` are this phase's earlier durations. Without any, it is allowed `unknown` seconds."""
    if seconds <= max(_STALL_SECONDS, _STALL_FACTOR * median(usual) if usual else unknown):
        return None
    against = f", where {duration(median(usual))} is usual" if usual else ""
    fix = "See `appliance watch` and `appliance logs --trainer`. `appliance stop` and `resume` start it afresh."
    return Finding("stalled", f"{activity} has taken {duration(seconds)}{against}.", fix)


def filling_disk(free: int, bytes_per_second: float | None, seconds_left: float, floor: float) -> Finding | None:
    if not bytes_per_second or bytes_per_second <= 0 or free - bytes_per_second * seconds_left >= floor:
        return None
    evidence = (
        f"The disk has {size_text(free)} free and loses {size_text(int(bytes_per_second * 3600))} an hour. That lasts "
        f"{duration((free - floor) / bytes_per_second)}, and the run needs about {duration(seconds_left)}."
    )
    return Finding(
        "disk_filling", evidence, "Make room, as with `appliance images prune`, or lower train.keep_checkpoints."
    )


def _chance_of_streak(length: int, before: Steps) -> float:
    """By Laplace's rule of succession, so that a few lucky steps do not pass for a high rate."""
    seen, taught = sum(step.groups for step in before), sum(step.trained_groups for step in before)
    return math.prod((seen - taught + 1 + count) / (seen + 2 + count) for count in range(length))


def _ends(steps: Steps, longest: int = _WINDOW) -> tuple[Steps, Steps]:
    """The first steps and the last, if there are enough for both."""
    size = min(longest, len(steps) // 2)
    return (steps[:size], steps[-size:]) if size >= _WINDOW else ((), ())


def _mean(steps: Steps, metric: str) -> float:
    return fmean(step.metrics[metric] for step in steps)


def _share(steps: Steps, metric: str) -> tuple[float, int]:
    episodes = sum(step.episodes for step in steps)
    return sum(step.metrics[metric] for step in steps) / max(1, episodes), episodes


def _has_risen(then: tuple[float, int], now: tuple[float, int], by: float) -> bool:
    return now[0] - then[0] > max(by, 3 * _error(then, now))


def _error(*shares: tuple[float, int]) -> float:
    """The standard error of their difference. Each has a success and a failure added, so that it is never 0."""
    smoothed = [((min(1, max(0, share)) * count + 1) / (count + 2), count + 2) for share, count in shares]
    return math.sqrt(sum(share * (1 - share) / count for share, count in smoothed))


def _named(steps: Steps) -> str:
    return f"step {steps[0].step}" if len(steps) == 1 else f"steps {steps[0].step} to {steps[-1].step}"
