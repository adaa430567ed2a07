"""Making outside text safe to show or log."""

import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def printable(text: str, limit: int = 20_000) -> str:
    """`text` with nothing that a terminal would act on, cut in the middle to about `limit` characters."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - 2 * half} characters ...] {text[-half:]}"
    text = _ESCAPE_SEQUENCE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    plain = len(text) <= limit and text.isascii() and text.isprintable()
    return " ".join((text if plain else printable(text, limit)).split())


def without_credentials(text: str) -> str:
    """`text` with the user name and password of every URL removed."""
    return _URL_CREDENTIALS.sub("", text)


def as_launched(message: str) -> str:
    """Who started us through launch.sh has no `appliance` on their PATH."""
    return message.replace("`appliance ", "`bash launch.sh ") if sys.argv[1:2] == ["launch"] else message


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append, if one of the choices is really close."""
    return "".join(f" Did you mean {each!r}?" for each in get_close_matches(word[:200], list(choices), n=1, cutoff=0.7))


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word[:200], list(choices), n=1, cutoff=0)), None)
