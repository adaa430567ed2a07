"""Looking into a list of command-line words. Whether each flag exists is for Slime's own parser to say."""

import re
from collections.abc import Sequence

_FLAG = re.compile(r"--[A-Za-z]")


def flags_in(words: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag with its values, joined by spaces. A switch has none."""
    found: list[list[str]] = []
    for word in words:
        if _FLAG.match(word):
            found.append(word.split("=", 1))
        elif found:
            found[-1].append(word)
    return [(flag, " ".join(values)) for flag, *values in found]


def number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
