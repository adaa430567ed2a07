"""Draft tokens for speculative decoding, by looking up what followed the same tokens before."""

from array import array
from collections.abc import Sequence

_MATCH_LENGTHS = (16, 8, 4, 2)
_REMEMBERED_TOKENS = 4096
_TOKEN_BYTES = array("i").itemsize


class NgramDrafter:
    """Drafts a sequence's next tokens from its own past and from recent replies. An agent copies and repeats much."""

    def __init__(self) -> None:
        self._replies = b""

    def remember(self, tokens: Sequence[int]) -> None:
        """Keep a finished reply, which other sequences may resemble."""
        self._replies = (self._replies + array("i", tokens).tobytes())[-_TOKEN_BYTES * _REMEMBERED_TOKENS :]

    def draft(self, tokens: "array[int]", allow_short_match: bool) -> list[int]:
        """Return what followed the longest match of the last tokens: as many as matched, since longer is surer."""
        sequence = tokens.tobytes()
        for length in _MATCH_LENGTHS if allow_short_match else _MATCH_LENGTHS[:-1]:
            suffix = sequence[-_TOKEN_BYTES * length :]
            for history in (sequence, self._replies):
                start = history.rfind(suffix, 0, len(history) - _TOKEN_BYTES)
                if start >= 0 and not start % _TOKEN_BYTES:
                    return array("i", history[start + len(suffix) : start + 2 * len(suffix)]).tolist()
        return []
