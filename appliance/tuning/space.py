"""What a search may try for each key."""

import math
from collections.abc import Sequence
from operator import attrgetter

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from appliance.errors import UserError
from appliance.recipe.loading import word_settings
from appliance.recipe.schema import Recipe, keys
from appliance.utils.text import one_line

Space = dict[str, BaseDistribution]

_FIX = "Write a range, as in train.lr=1e-5..1e-3, or choices, as in train.group_size=4,8,16."


def space_of(searches: Sequence[str]) -> Space:
    space: Space = {}
    for search in searches:
        key, equals, text = search.partition("=")
        if not equals:
            raise UserError(f"--search {one_line(search)} gives no values.", _FIX)
        word_settings([search])
        if key in space or key == "run.name":
            raise UserError(f"--search cannot take {key}{' twice' * (key in space)}.", "Remove it.")
        space[key] = _distribution(key, text)
    return space


def words_of(values: dict[str, object]) -> list[str]:
    """Five digits of a rate are plenty."""
    return [f"{key}={f'{value:.5g}' if isinstance(value, float) else value}" for key, value in values.items()]


def extremes(each: BaseDistribution) -> Sequence[object]:
    if isinstance(each, CategoricalDistribution):
        return each.choices
    assert isinstance(each, FloatDistribution | IntDistribution)
    return each.low, each.high


def size_of(space: Space) -> float:
    """How many different trials it allows."""
    return math.prod(map(_size, space.values()))


def _size(each: BaseDistribution) -> float:
    if isinstance(each, FloatDistribution):
        return math.inf
    return each.high - each.low + 1 if isinstance(each, IntDistribution) else len(extremes(each))


def own_values(space: Space, recipe: Recipe) -> dict[str, object]:
    """Those of the recipe's own values that lie in the space."""
    found: dict[str, object] = {}
    for key, each in space.items():
        value = attrgetter(key)(recipe)
        if isinstance(each, CategoricalDistribution):
            for word in each.choices:
                if word_settings([f"{key}={word}"])[key].value == value:
                    found[key] = word
        elif isinstance(each, FloatDistribution | IntDistribution) and each.low <= value <= each.high:
            found[key] = value
    return found


def _distribution(key: str, text: str) -> BaseDistribution:
    kind = keys()[key].annotation
    if kind in (int, float) and ".." in text:
        try:
            low, high = map(int if kind is int else float, text.split(".."))
        except ValueError:
            raise UserError(f"{key}={one_line(text)} is no range of {'whole ' * (kind is int)}numbers.", _FIX) from None
        if not low + abs(low) / 100 < high < math.inf and not (kind is int and low < high):
            raise UserError(f"The range {key}={one_line(text)} does not rise by at least a hundredth.", _FIX)
        # Over a factor of ten or more, ratios matter and not differences.
        log = 0 < 10 * low <= high * (1 + 1e-9)
        return IntDistribution(int(low), int(high), log) if kind is int else FloatDistribution(low, high, log)
    choices = list(dict.fromkeys(map(str.strip, text.split("|" if "|" in text else ","))))
    if len(choices) < 2:
        raise UserError(f"--search {key}={one_line(text)} leaves nothing to choose.", _FIX)
    return CategoricalDistribution(choices)
