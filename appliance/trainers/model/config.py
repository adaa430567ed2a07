"""A model's config.json, read without transformers. Every value is checked as it is asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson

from appliance.errors import UserError
from appliance.utils.files import read_text
from appliance.utils.text import one_line

_FIX = "Check model.name, and that this is the file as the model's makers published it."
_LARGEST = 10**12
MOST_LAYERS = 1024


@dataclass(frozen=True)
class HubConfig:
    path: Path
    values: dict[str, Any]
    """The language model's, even where they lie under `text_config`. Null counts as absent."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        try:
            document = orjson.loads(read_text(path, "model's configuration", limit_mib=16))
        except orjson.JSONDecodeError as error:
            raise UserError(f"{path} is not valid JSON: {error}.", _FIX) from None
        if not isinstance(document, dict):
            raise UserError(f"{path} does not hold a JSON object.", _FIX)
        outer = cls(path, _present(document))
        inner = outer.table("text_config")
        tied = "tie_word_embeddings"
        if tied in outer.values and inner.get(tied, outer.values[tied]) != outer.values[tied]:
            raise UserError(f"{path}: {tied} and text_config.{tied} disagree.", _FIX)
        text = cls(path, outer.values | inner | {"model_type": outer.values.get("model_type", "")})
        # transformers 5 gathers in rope_parameters what used to be rope_scaling and two keys of their own.
        rope = text.table("rope_parameters") | text.table("rope_scaling")
        moved = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        return cls(path, text.values | moved | {"rope_scaling": rope})

    @property
    def kind(self) -> str:
        return one_line(str(self.values["model_type"]), 100)

    def count(self, key: str, default: int | None = None, most: int = _LARGEST) -> int:
        value = self.values.get(key, default)
        if key not in self.values and default is not None:
            return default
        if type(value) not in (int, float) or value is None or not 1 <= value <= most or value != int(value):
            raise self.wrong(key, f"a whole number from 1 to {most:,}")
        return int(value)

    def fraction(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= 1:
            raise self.wrong(key, "a number above 0 and at most 1")
        return float(value)

    def switch(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.values.get(key, []), list):
            raise self.wrong(key, "a list")
        return value

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.values.get(key, {}), dict):
            raise self.wrong(key, "an object")
        return _present(value)

    def shown(self, key: str) -> str:
        if key not in self.values:
            return f"no {key}"
        return f"{key} = {one_line(orjson.dumps(self.values[key]).decode(), 160)}"

    def wrong(self, key: str, wanted: str) -> UserError:
        return UserError(f"{self.path} has {self.shown(key)}, where {wanted} is needed.", _FIX)


def _present(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}
