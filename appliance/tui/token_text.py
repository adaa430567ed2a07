"""The text of each token. Only the vocabulary is read: a whole tokenizer can take more memory than the TUI may."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from appliance.errors import UserError
from appliance.utils.files import read_bytes

_SHOWN_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE gives the other bytes the characters from 256 on.
_BYTES = {each: each for each in _SHOWN_BYTES} | dict(enumerate(sorted(set(range(256)) - set(_SHOWN_BYTES)), 256))


@lru_cache(maxsize=1)
def pieces(model: Path) -> Callable[[int], str]:
    """Each piece is quoted and escaped. Without the model's folder there is no text."""
    try:
        # As Latin-1 it takes a byte a character, and only the pieces that are shown need decoding.
        text = read_bytes(model / "tokenizer.json", "tokenizer", limit_mib=256).decode("latin-1")
        vocabulary, added = (_value_of(key, text) for key in ("vocab", "added_tokens"))
        byte_level = '"ByteLevel"' in text
        if isinstance(vocabulary, list):
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        assert isinstance(vocabulary, dict) and isinstance(added, list)
        ordinary = {token: piece for piece, token in vocabulary.items()}
        special = {each["id"]: each["content"] for each in added}
    except (UserError, ValueError, LookupError, TypeError, AssertionError, RecursionError):
        return lambda _token: "(no tokenizer)"

    def piece(token: int) -> str:
        found = special.get(token) or ordinary.get(token, "")
        if max(found, default="") < "\u0100":
            found = found.encode("latin-1").decode(errors="replace")
        if token not in special and byte_level:
            found = bytes(_BYTES.get(ord(each), 63) for each in found).decode(errors="backslashreplace")
        return repr(found.replace("▁", " "))

    return piece


def _value_of(key: str, text: str) -> object:
    if not (found := re.search(rf'"{key}"\s*:\s*(?=[\[{{])', text)):
        raise ValueError(f"There is no {key}.")
    return json.JSONDecoder().raw_decode(text, found.end())[0]
