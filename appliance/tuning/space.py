"""The search space: the values that `tune` may try for each recipe key, as Optuna distributions."""

import math
from collections.abc import Sequence
from operator import attrgetter

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from appliance.errors import UserError
from appliance.recipe.loading import word_settings
from appliance.recipe.schema import Recipe, keys
from appliance.utils.text import one_line

SearchSpace = dict[str, BaseDistribution]
"""A distribution for each recipe key. Its `repr` is hashed into the name of the search's folder."""

_FIX = "Write a range, as in train.lr=1e-5..1e-3, or choices, as in train.group_size=4,8,16."


def parse_space(searches: Sequence[str]) -> SearchSpace:
    """Build a search space from the values of `--search`."""
    space: SearchSpace = {}
    for search in searches:
        key, equals, values = search.partition("=")
        if not equals:
            raise UserError(f"--search {one_line(search)} gives no values.", _FIX)
        word_settings([search])  # This refuses an unknown key.
        if key in space:
            raise UserError(f"--search cannot take {key} twice.", "Remove it.")
        if key == "run.name":
            raise UserError("--search cannot take run.name.", "Remove it.")
        space[key] = _parse_distribution(key, values)
    return space


def as_settings(values: dict[str, object]) -> list[str]:
    """Write values as `key=value` settings. A float gets five digits, which is plenty for a rate."""
    return [f"{key}={value:.5g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()]


def extreme_values(distribution: BaseDistribution) -> Sequence[object]:
    """The two ends of a range, or all the choices."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return distribution.low, distribution.high


def space_size(space: SearchSpace) -> float:
    """How many different trials the space allows."""
    return math.prod(map(_value_count, space.values()))


def _value_count(distribution: BaseDistribution) -> float:
    if isinstance(distribution, FloatDistribution):
        return math.inf
    if isinstance(distribution, IntDistribution):
        return distribution.high - distribution.low + 1
    return len(extreme_values(distribution))


def recipe_values(space: SearchSpace, recipe: Recipe) -> dict[str, object]:
    """Those of the recipe's own values that lie in the space."""
    values: dict[str, object] = {}
    for key, distribution in space.items():
        value = attrgetter(key)(recipe)
        if isinstance(distribution, CategoricalDistribution):
            for choice in distribution.choices:
                if word_settings([f"{key}={choice}"])[key].value == value:
                    values[key] = choice
        else:
            assert isinstance(distribution, FloatDistribution | IntDistribution)
            if distribution.low <= value <= distribution.high:
                values[key] = value
    return values


def _parse_distribution(key: str, text: str) -> BaseDistribution:
    key_type = keys()[key].annotation
    if key_type in (int, float) and ".." in text:
        return _parse_range(key, text, whole=key_type is int)
    separator = "|" if "|" in text else ","
    choices = list(dict.fromkeys(choice.strip() for choice in text.split(separator)))
    if len(choices) < 2:
        raise UserError(f"--search {key}={one_line(text)} leaves nothing to choose.", _FIX)
    return CategoricalDistribution(choices)


def _parse_range(key: str, text: str, whole: bool) -> BaseDistribution:
    try:
        low, high = map(int if whole else float, text.split(".."))
    except ValueError:
        numbers = "whole numbers" if whole else "numbers"
        raise UserError(f"{key}={one_line(text)} is not a range of {numbers}.", _FIX) from None
    rises = low < high if whole else low + abs(low) / 100 < high < math.inf
    if not rises:
        raise UserError(f"The range {key}={one_line(text)} does not rise by at least a hundredth.", _FIX)
    # Over a factor of ten or more, ratios matter and not differences.
    log = 0 < 10 * low <= high * (1 + 1e-9)
    if whole:
        return IntDistribution(int(low), int(high), log=log)
    return FloatDistribution(low, high, log=log)
