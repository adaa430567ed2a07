"""Parsing flags with Slime's own parsers, but strictly: by itself Slime passes over any flag that it does not know.

`python -m appliance.trainers.slime.worker.parser FLAGS` checks a training command, and starts nothing.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any
from unittest.mock import patch

from appliance.errors import UserError

FIX = "Correct slime.flags or slime.model_flags in the recipe. `appliance plan` prints the whole command."
_FLAG = re.compile(r"--?[A-Za-z]")
REFUSED = "Refused: "
"""Begins the line in which the check gives its reason."""


def parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    from slime.utils.arguments import parse_args

    with strictly(flags):
        arguments: argparse.Namespace = parse_args()
    return arguments


@contextmanager
def strictly(flags: Sequence[str]) -> Iterator[None]:
    """The block parses `flags` as the command line. Raises if a word meant nothing to any of its parsers."""
    known: dict[str, argparse.Action] = {}
    original = argparse.ArgumentParser.parse_known_args

    def recording(parser: argparse.ArgumentParser, *arguments: Any, **options: Any) -> Any:
        known.update(parser._option_string_actions)
        return original(parser, *arguments, **options)

    def refusing(_parser: argparse.ArgumentParser, message: str) -> None:
        raise UserError(f"Slime refuses its flags: {message}.", FIX)

    try:
        with (
            patch.object(sys, "argv", [sys.argv[0], *flags]),
            patch.multiple(argparse.ArgumentParser, parse_known_args=recording, error=refusing),
        ):
            yield
    except (AssertionError, ValueError, KeyError, FileNotFoundError, NotImplementedError) as error:
        raise UserError(f"Slime refuses its flags: {' '.join(str(error).split()) or repr(error)}", FIX) from error
    if problems := list(_problems(flags, known)):
        raise UserError(" ".join(problems), FIX)


def _problems(flags: Sequence[str], known: dict[str, argparse.Action]) -> Iterator[str]:
    """Abbreviations count as unknown: each of Slime's parsers would complete them in its own way."""
    room, last = 0, "the start"
    for word in flags:
        if not _FLAG.match(word):
            if not room:
                yield f"The word {word!r} after {last} belongs to no flag."
            room = max(0, room - 1)
            continue
        last, equals, _ = word.partition("=")
        if last not in known:
            guess = "".join(f" Did you mean {each}?" for each in get_close_matches(last, known, n=1))
            yield f"Slime has no flag {last}.{guess}"
            room = len(flags)
        else:
            count = known[last].nargs
            room = 0 if equals else count if isinstance(count, int) else 1 if count in (None, "?") else len(flags)


if __name__ == "__main__":
    try:
        parse_flags(sys.argv[1:])
    except UserError as error:
        sys.exit(f"{REFUSED}{error.cause}")
