"""Text to tokens and back, such that outside text can never become a control token."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from appliance.errors import UserError
from appliance.gateway.tokens.model_files import FIX, load_tokenizer, read_json


class Tokenizer:
    def __init__(self, folder: Path, end: str) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise UserError(f"The model in {folder} has no tokenizer.json.", FIX)
        self._definition = read_json(folder / "tokenizer.json")
        self._tokenizer = load_tokenizer(self._definition, folder)
        added = self._tokenizer.get_added_tokens_decoder()
        self._control = {each.content: key for key, each in added.items() if each.special or each.content[0] == "<"}
        longest_first = sorted(self._control, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._marker = secrets.token_hex(12)
        found = [self._tokenizer.token_to_id(end)]
        for name in ("generation_config.json", "config.json"):
            listed = read_json(folder / name).get("eos_token_id")
            found += listed if isinstance(listed, list) else [listed]
        self.stop_ids = sorted({each for each in found if isinstance(each, int)})

    def escape_special_tokens(self, value: Any) -> Any:
        """Break up the control-token strings in text, or all through a JSON value. `encoded` joins them again."""
        if isinstance(value, str):
            text = value if value.isascii() else value.encode(errors="replace").decode()
            return self._control_pattern.sub(lambda match: match[0][0] + self._marker + match[0][1:], text)
        if isinstance(value, dict):
            return {self.escape_special_tokens(key): self.escape_special_tokens(each) for key, each in value.items()}
        return list(map(self.escape_special_tokens, value)) if isinstance(value, list) else value

    def encoded(self, text: str) -> list[int]:
        if self._marker not in text:
            return _ids(self._tokenizer, text)
        tokens = []
        for piece in self._control_pattern.split(text):
            if piece in self._control:
                tokens.append(self._control[piece])
            else:
                tokens += _ids(self._plain, piece.replace(self._marker, ""))
        return tokens

    def text(self, before: Sequence[int], sampled: Sequence[int]) -> str:
        """Decoded after some context, since some tokenizers drop the leading space of the first token."""
        context, shown = list(before[-4:]), [token for token in sampled if token not in self.stop_ids]
        start = len(self._tokenizer.decode(context, skip_special_tokens=False))
        return str(self._tokenizer.decode(context + shown, skip_special_tokens=False)[start:])

    @cached_property
    def _plain(self) -> Any:
        changes: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
        return tokenizers.Tokenizer.from_str(json.dumps(self._definition | changes))


def _ids(tokenizer: Any, text: str) -> list[int]:
    """Unlike `encode`, this works out no offsets, and lets other threads run."""
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids
