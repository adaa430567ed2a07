"""Helpers for messages: making outside text safe to show or log, and suggesting corrections."""

import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def without_escape_sequences(text: str) -> str:
    """Return a program's output without its colours and its other commands to a terminal."""
    return _ESCAPE_SEQUENCE.sub("", text)


def printable(text: str, limit: int = 20_000) -> str:
    """`text` with nothing that a terminal would act on, cut in the middle to about `limit` characters."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - 2 * half} characters ...] {text[-half:]}"
    text = without_escape_sequences(text.replace("\r\n", "\n").replace("\r", "\n"))
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as `printable` gives it, on one line and with single spaces."""
    is_safe = len(text) <= limit and text.isascii() and text.isprintable()
    if not is_safe:
        text = printable(text, limit)
    return " ".join(text.split())


def without_credentials(text: str) -> str:
    """`text` with the user name and password of every URL removed."""
    return _URL_CREDENTIALS.sub("", text)


def with_launch_command(message: str) -> str:
    """Spell a message's commands as `bash launch.sh ...` for a user who started us so, and has no `appliance`."""
    return message.replace("`appliance ", "`bash launch.sh ") if sys.argv[1:2] == ["launch"] else message


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append, if one of the choices is really close."""
    matches = get_close_matches(word[:200], list(choices), n=1, cutoff=0.7)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def closest_match(word: str, choices: Iterable[str]) -> str | None:
    """The choice that is most like `word`, however little. It is None only if there are no choices."""
    matches = get_close_matches(word[:200], list(choices), n=1, cutoff=0)
    return matches[0] if matches else None
