"""What a build has found so far, a line at a time, so that the same command goes on where it stopped."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from appliance.errors import UserError
from appliance.gym.build.survey import Coverage
from appliance.utils.files import write_atomically

_FORMAT = 1


@dataclass(frozen=True)
class Outcome:
    name: str
    origin: str
    row: dict[str, Any] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list)
    reason: str = ""
    """Why it makes no task."""
    detail: str = ""


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.conditions: dict[str, object] = {}
        self.survey: Coverage | None = None
        self.outcomes: dict[str, Outcome] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A kill may have cut a line short. What it said is worked out again.
            with suppress(ValueError):
                self._read(json.loads(line))

    def begin(self, conditions: dict[str, object]) -> None:
        write_atomically(self._path, json.dumps({"format": _FORMAT, "conditions": conditions}))
        self.conditions, self.survey, self.outcomes = conditions, None, {}

    def add(self, found: Coverage | Outcome) -> None:
        entry = {"survey" if isinstance(found, Coverage) else "outcome": asdict(found)}
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps(entry)}")
        self._read(entry)

    def rows(self, origin: str = "") -> list[dict[str, Any]]:
        return [each.row for each in self.outcomes.values() if each.row and origin in ("", each.origin)]

    def _read(self, entry: dict[str, Any]) -> None:
        if entry.get("format", _FORMAT) > _FORMAT:
            raise UserError(f"{self._path} comes from a newer release.", "Upgrade the appliance.")
        self.conditions = entry.get("conditions", self.conditions)
        if "survey" in entry:
            self.survey = Coverage(**entry["survey"])
        if "outcome" in entry:
            self.outcomes[entry["outcome"]["name"]] = Outcome(**entry["outcome"])
