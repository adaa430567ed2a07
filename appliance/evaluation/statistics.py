"""Scores with 95% intervals. The task is the unit, because the samples of one task are not independent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import comb, sqrt
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Count:
    """How many of one task's episodes have a score, and how many of those solved it."""

    solved: int
    scored: int


@dataclass(frozen=True)
class Estimate:
    """A mean over some tasks, with its 95% confidence interval."""

    value: float
    low: float
    high: float
    tasks: int


def pass_at(k: int, counts: Iterable[Count]) -> Estimate | None:
    """Return the unbiased estimate of pass@k, over the tasks that have `k` scores. Returns None if none has."""
    chances = [
        1 - comb(count.scored - count.solved, k) / comb(count.scored, k) for count in counts if count.scored >= k
    ]
    return _estimate(chances, least=0.0, weight=_Z**2 / 2) if chances else None


def gain(pairs: Iterable[tuple[Count, Count]]) -> Estimate:
    """Return the second's pass@1 less the first's, from a pair of counts for each task."""
    differences = [second.solved / second.scored - first.solved / first.scored for first, second in pairs]
    return _estimate(differences, least=-1.0, weight=1.0)


def _estimate(values: Sequence[float], least: float, weight: float) -> Estimate:
    """Return the mean with a normal interval, for which `weight` imagined tasks are added at `least` and at 1.

    Without them, equal values would give an interval of no width. With one sample of each task, this is the interval
    of Agresti and Coull for a rate, and that of Bonett and Price for a paired difference.
    """
    count = len(values) + 2 * weight
    centre = (sum(values) + weight * (least + 1)) / count
    squares = sum((value - centre) ** 2 for value in values) + weight * ((least - centre) ** 2 + (1 - centre) ** 2)
    margin = _Z * sqrt(squares) / count
    return Estimate(fmean(values), low=max(least, centre - margin), high=min(1.0, centre + margin), tasks=len(values))
