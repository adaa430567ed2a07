"""Draws arguments for the starter's functions, and calls them. A parameter's name decides what it is given."""

import copy
import sys
from collections.abc import Callable, Sequence
from random import Random
from types import FrameType
from typing import Any

_WORDS = ("cat", "tree", "level", "apple", "noon", "sky", "banana", "pop", "to", "orange", "dad", "green", "eye")
_MORE_WORDS = ("cattle", "toast", "noodle", "pen", "radar", "stone", "kayak", "ant", "greet", "little", "a", "wow")
_MAX_LINES = 5000

Arguments = tuple[object, ...]


def _draw_word(random: Random) -> str:
    return random.choice(_WORDS + _MORE_WORDS)


def _draw_numbers(random: Random) -> list[int]:
    lowest = random.choice((-5, 0, 1))
    return [random.randint(lowest, 9) for _ in range(random.choice((0, 2, 2, 3, 3, 3, 4, 5)))]


_DRAWS: dict[str, Callable[[Random], object]] = {
    "a b c x offset limit target default value": lambda random: random.choice((0, 3, *random.sample(range(-9, 10), 5))),
    "k": lambda random: random.randint(1, 4),
    "n": lambda random: random.randint(0, 15),
    "number age": lambda random: random.randint(5, 40),
    "numbers items others values": _draw_numbers,
    "word name first_name last_name": _draw_word,
    "words keys": lambda random: random.sample(_WORDS, random.randint(2, 3)),
    "sentence": lambda random: " ".join(random.sample(_WORDS, random.randint(2, 4))),
    "letter old new": lambda random: random.choice("aeioutnlprsgkwy"),
    "prefix": lambda random: _draw_word(random)[: random.randint(1, 2)],
    "suffix": lambda random: _draw_word(random)[-random.randint(1, 2) :],
    "extension": lambda random: random.choice(("txt", "py", "csv")),
    "key": lambda random: random.choice("abcd"),
    "mapping": lambda random: {key: random.randint(1, 9) for key in sorted(random.sample("abcd", 2))},
}
"""How to draw a value, for each set of parameter names."""
_DRAW_BY_NAME = {name: draw for names, draw in _DRAWS.items() for name in names.split()}


def draw_arguments(parameters: Sequence[str], random: Random) -> Arguments:
    """Draw one value for each parameter. One with an unlisted name is a measure, such as a width or a price."""
    return tuple(_DRAW_BY_NAME[name](random) if name in _DRAW_BY_NAME else random.randint(1, 15) for name in parameters)


def compile_function(source: str, name: str) -> Callable[..., object]:
    """Run `source` in this process, and return its function `name`.

    This is only for our own functions and the bugs that we put into them. A model's code never comes here.
    """
    scope: dict[str, Any] = {}
    exec(source, scope)
    function: Callable[..., object] = scope[name]
    return function


def call_with_line_limit(function: Callable[..., object], arguments: Arguments) -> object:
    """Return what the call returns, or the exception that it raises.

    An endless loop ends in `TimeoutError`. Lines are counted in place of seconds, so that every machine agrees.
    """
    lines = 0

    def count_line(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal lines
        lines += 1
        if lines > _MAX_LINES:
            raise TimeoutError
        return count_line

    arguments = copy.deepcopy(arguments)
    previous_tracer = sys.gettrace()
    sys.settrace(count_line)
    try:
        return function(*arguments)
    except Exception as error:
        return error
    finally:
        sys.settrace(previous_tracer)
