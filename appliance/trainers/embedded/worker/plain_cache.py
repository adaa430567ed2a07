"""Decoding with transformers' own cache, one sequence after another, for models that cannot share prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from appliance.trainers.embedded.worker.sampling import Ahead

_MAX_SEQUENCES = 8


@dataclass
class Cursor:
    tokens: list[int]
    computed: int = 0
    cache: Any = None
    reused: int = 0


class PlainCache:
    def __init__(self, model: Any, device: str) -> None:
        self._model = model
        self._device = device
        self._sequences = 0

    def has_room(self, prompt: Sequence[int]) -> bool:
        return self._sequences < _MAX_SEQUENCES

    def begin(self, tokens: Sequence[int]) -> Cursor:
        self._sequences += 1
        return Cursor(list(tokens))

    def append(self, cursor: Cursor, token: int) -> None:
        cursor.tokens.append(token)

    def release(self, cursor: Cursor) -> None:
        self._sequences -= 1

    def clear(self) -> None:
        """Nothing outlives a sequence here."""

    def advance(self, cursors: Sequence[Cursor]) -> tuple[Tensor | None, list[Ahead]]:
        logits = []
        for cursor in cursors:
            ids = torch.tensor([cursor.tokens[cursor.computed :]], device=self._device)
            output = self._model(input_ids=ids, cache=cursor.cache, use_cache=True, logits_to_keep=1)
            cursor.cache = output.get("cache")
            cursor.computed = 0 if cursor.cache is None else len(cursor.tokens)
            logits.append(output.logits[0, -1])
        return torch.stack(logits), [Ahead([row], []) for row in range(len(cursors))]
