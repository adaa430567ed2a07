"""Decodes single tokens for display. Only the vocabulary is read, since a whole tokenizer takes too much memory."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from appliance.errors import UserError
from appliance.utils.files import read_bytes

# Byte-level BPE writes a printable byte as itself, and gives the other bytes the characters from 256 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE_BYTES} | dict(enumerate(_OTHER_BYTES, 256))
_UNKNOWN_BYTE = ord("?")


@lru_cache(maxsize=1)
def token_decoder(model: Path) -> Callable[[int], str]:
    """Return a function that gives a token's text, quoted and escaped, or a placeholder if there is no tokenizer."""
    try:
        # As Latin-1 the file takes one byte for each character, and only the pieces that are shown need decoding.
        text = read_bytes(model / "tokenizer.json", "tokenizer", limit_mib=256).decode("latin-1")
        vocabulary = _json_value("vocab", text)
        added_tokens = _json_value("added_tokens", text)
        byte_level = '"ByteLevel"' in text
        if isinstance(vocabulary, list):
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        assert isinstance(vocabulary, dict) and isinstance(added_tokens, list)
        ordinary = {token: piece for piece, token in vocabulary.items()}
        special = {added["id"]: added["content"] for added in added_tokens}
    except (UserError, ValueError, LookupError, TypeError, AssertionError, RecursionError):
        return lambda _token: "(no tokenizer)"

    def decode(token: int) -> str:
        piece = special.get(token) or ordinary.get(token, "")
        if max(piece, default="") < "\u0100":
            piece = piece.encode("latin-1").decode(errors="replace")
        if byte_level and token not in special:
            raw = bytes(_BYTE_OF_CHARACTER.get(ord(character), _UNKNOWN_BYTE) for character in piece)
            piece = raw.decode(errors="backslashreplace")
        return repr(piece.replace("▁", " "))

    return decode


def _json_value(key: str, text: str) -> object:
    """Parse the first list or object under `key`, and nothing else of the JSON text."""
    match = re.search(rf'"{key}"\s*:\s*(?=[\[{{])', text)
    if not match:
        raise ValueError(f"There is no {key}.")
    return json.JSONDecoder().raw_decode(text, match.end())[0]
