"""Guesses at a sequence's next tokens, from what followed its last few before. An agent copies and repeats much."""

from array import array
from collections.abc import Sequence

_MATCH_LENGTHS = (16, 8, 4, 2)
_REMEMBERED_TOKENS = 4096
_WIDTH = array("i").itemsize


class Guesser:
    def __init__(self) -> None:
        self._replies = b""

    def remember(self, tokens: Sequence[int]) -> None:
        """A finished reply, which other sequences may resemble."""
        self._replies = (self._replies + array("i", tokens).tobytes())[-_WIDTH * _REMEMBERED_TOKENS :]

    def guess(self, tokens: "array[int]", boldly: bool) -> list[int]:
        """As many tokens as matched, since a longer match is a surer one. The shortest counts only `boldly`."""
        own = tokens.tobytes()
        for length in _MATCH_LENGTHS if boldly else _MATCH_LENGTHS[:-1]:
            ending = own[-_WIDTH * length :]
            for text in (own, self._replies):
                at = text.rfind(ending, 0, len(text) - _WIDTH)
                if at >= 0 and not at % _WIDTH:
                    return array("i", text[at + len(ending) : at + 2 * len(ending)]).tolist()
        return []
