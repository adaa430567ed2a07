"""Calls for the starter's functions, and what they return. A parameter's name decides what it is given."""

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


def _word(random: Random) -> str:
    return random.choice(_WORDS + _MORE_WORDS)


def _numbers(random: Random) -> list[int]:
    lowest = random.choice((-5, 0, 1))
    return [random.randint(lowest, 9) for _ in range(random.choice((0, 2, 2, 3, 3, 3, 4, 5)))]


_KINDS: dict[str, Callable[[Random], object]] = {
    "a b c x offset limit target default value": lambda random: random.choice((0, 3, *random.sample(range(-9, 10), 5))),
    "k": lambda random: random.randint(1, 4),
    "n": lambda random: random.randint(0, 15),
    "number age": lambda random: random.randint(5, 40),
    "numbers items others values": _numbers,
    "word name first_name last_name": _word,
    "words keys": lambda random: random.sample(_WORDS, random.randint(2, 3)),
    "sentence": lambda random: " ".join(random.sample(_WORDS, random.randint(2, 4))),
    "letter old new": lambda random: random.choice("aeioutnlprsgkwy"),
    "prefix": lambda random: _word(random)[: random.randint(1, 2)],
    "suffix": lambda random: _word(random)[-random.randint(1, 2) :],
    "extension": lambda random: random.choice(("txt", "py", "csv")),
    "key": lambda random: random.choice("abcd"),
    "mapping": lambda random: {key: random.randint(1, 9) for key in sorted(random.sample("abcd", 2))},
}
_BY_NAME = {name: draw for names, draw in _KINDS.items() for name in names.split()}


def draw_arguments(parameters: Sequence[str], random: Random) -> Arguments:
    """Any other name is a measure, such as a width or a price."""
    return tuple(_BY_NAME[name](random) if name in _BY_NAME else random.randint(1, 15) for name in parameters)


def compiled(source: str, name: str) -> Callable[..., object]:
    """Only for our own functions and the bugs that we put into them. A model's code never comes here."""
    scope: dict[str, Any] = {}
    exec(source, scope)
    function: Callable[..., object] = scope[name]
    return function


def result_of(function: Callable[..., object], arguments: Arguments) -> object:
    """What the call returns, or the exception that it raises. Lines are counted, so every machine agrees."""
    lines = 0

    def count(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal lines
        if (lines := lines + 1) > _MAX_LINES:
            raise TimeoutError
        return count

    arguments, previous = copy.deepcopy(arguments), sys.gettrace()
    sys.settrace(count)
    try:
        return function(*arguments)
    except Exception as error:
        return error
    finally:
        sys.settrace(previous)
