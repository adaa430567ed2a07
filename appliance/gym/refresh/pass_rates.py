"""Predicts how often the policy solves a bug, from its kind, place and size.

This is a logistic regression with a Gaussian prior on each effect. The prior says that larger and more hidden bugs are
harder, which aims the first tasks. The run's own groups soon outweigh it, the newest most of all.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.gym.build.candidates import EASY_KINDS

_TYPICAL_SIZE = 7
_GROUP_WEIGHT = 3
"""A group counts as this many trials. Its episodes share a task, so they say less than as many tasks would."""
_HALF_LIFE_GROUPS = 256
_PASSES = 12

_Effect = tuple[str, object]


@dataclass(frozen=True)
class BugTraits:
    """What a pass rate is predicted from. Of a data set's own task only the project is known."""

    project: str
    kind: str = ""
    difficulty: int = 1
    function: str = ""
    """The first faulty function, as `file.py::name`."""
    size: int = _TYPICAL_SIZE
    """The base-2 logarithm of the characters in its body."""
    direct: bool = False
    """Whether the statement's example is short, and calls that function."""
    is_given: bool = False
    """Whether the task is one of the gym's own. The policy may know its fix from a demonstration or an epoch."""

    def priors(self) -> dict[_Effect, float]:
        """Return the effects that add up to the log-odds of a solution, each with what it is expected to be."""
        effects: dict[_Effect, float] = {("policy", ""): 0, ("project", self.project): 0}
        if not self.function:
            return effects | {("kind", ""): -1}
        is_one_token = self.kind in EASY_KINDS
        return effects | {
            ("one token", is_one_token): 0 if is_one_token else -1,
            ("kind", self.kind): 0,
            ("difficulty", self.difficulty): 1 - self.difficulty,
            ("size", self.size): (_TYPICAL_SIZE - self.size) / 2,
            ("direct", self.direct): 0 if self.direct else -1,
            ("given", self.is_given): 0,
            ("file", (self.project, self.function.partition("::")[0])): 0,
            ("function", (self.project, self.function)): 0,
        }


class PassRates:
    """The fitted model. `groups` has each group's traits and its share of solved episodes, the oldest first."""

    def __init__(self, groups: Sequence[tuple[BugTraits, float]] = ()) -> None:
        priors: dict[_Effect, float] = {}
        members: dict[_Effect, list[int]] = defaultdict(list)
        log_odds = []
        for index, (traits, _) in enumerate(groups):
            own = traits.priors()
            priors |= own
            log_odds.append(sum(own.values()))
            for effect in own:
                members[effect].append(index)
        weights = [_GROUP_WEIGHT * 0.5 ** (age / _HALF_LIFE_GROUPS) for age in reversed(range(len(groups)))]

        self._effects = dict(priors)
        # Newton's method, on one effect at a time.
        for effect, indices in _PASSES * list(members.items()):
            precision = 0.1 if effect[0] == "policy" else 1.0
            slope = precision * (priors[effect] - self._effects[effect])
            curvature = precision
            for index in indices:
                rate = _logistic(log_odds[index])
                slope += weights[index] * (groups[index][1] - rate)
                curvature += weights[index] * rate * (1 - rate)
            change = max(-1.0, min(1.0, slope / curvature))
            self._effects[effect] += change
            for index in indices:
                log_odds[index] += change

    def predict(self, traits: BugTraits) -> float:
        return _logistic(sum(self._effects.get(effect, prior) for effect, prior in traits.priors().items()))

    def promise(self, traits: BugTraits) -> float:
        """Return a weight for choosing such a bug. It is 1 at a pass rate of a half, and about 0.05 at a tenth."""
        rate = self.predict(traits)
        return (4 * rate * (1 - rate)) ** 3


def _logistic(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
