"""Parses flags with Slime's own parsers, but strictly. By itself, Slime ignores any flag that it does not know.

`python -m appliance.trainers.slime.worker.parser FLAGS` checks a training command, and starts nothing.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NoReturn

from appliance.errors import UserError
from appliance.trainers.slime.worker.patches import intercept_argparse

FLAGS_FIX = "Correct slime.flags or slime.model_flags in the recipe. `appliance plan` prints the whole command."
REFUSAL_PREFIX = "Refused: "
"""Begins the line in which the check gives its reason."""
_FLAG = re.compile(r"--?[A-Za-z]")


def parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    """Return Slime's arguments. Raises `UserError` for a flag that is unknown or has a wrong value."""
    from slime.utils.arguments import parse_args

    with strict_parsing(flags):
        arguments: argparse.Namespace = parse_args()
    return arguments


@contextmanager
def strict_parsing(flags: Sequence[str]) -> Iterator[None]:
    """Have the block parse `flags` as its command line. Raises `UserError` if none of its parsers knew a word."""
    try:
        with intercept_argparse(flags, on_error=_refuse) as known_options:
            yield
    except (AssertionError, ValueError, KeyError, FileNotFoundError, NotImplementedError) as error:
        reason = " ".join(str(error).split()) or repr(error)
        raise UserError(f"Slime refuses its flags: {reason}", FLAGS_FIX) from error
    if problems := list(_ignored_words(flags, known_options)):
        raise UserError(" ".join(problems), FLAGS_FIX)


def _refuse(message: str) -> NoReturn:
    raise UserError(f"Slime refuses its flags: {message}.", FLAGS_FIX)


def _ignored_words(words: Sequence[str], known_options: Mapping[str, argparse.Action]) -> Iterator[str]:
    """Yield a sentence for each unknown flag and each surplus value.

    An abbreviation counts as unknown, since each of Slime's parsers would complete it differently.
    """
    flag = "the start"
    values_left: float = 0
    for word in words:
        if not _FLAG.match(word):
            if values_left:
                values_left -= 1
            else:
                yield f"The word {word!r} after {flag} belongs to no flag."
            continue
        flag, equals, _ = word.partition("=")
        if flag in known_options:
            values_left = 0 if equals else _max_values(known_options[flag])
        else:
            matches = get_close_matches(flag, known_options, n=1)
            guess = f" Did you mean {matches[0]}?" if matches else ""
            yield f"Slime has no flag {flag}.{guess}"
            values_left = math.inf


def _max_values(action: argparse.Action) -> float:
    if isinstance(action.nargs, int):
        return action.nargs
    return 1 if action.nargs in (None, "?") else math.inf


if __name__ == "__main__":
    try:
        parse_flags(sys.argv[1:])
    except UserError as error:
        sys.exit(f"{REFUSAL_PREFIX}{error.cause}")
