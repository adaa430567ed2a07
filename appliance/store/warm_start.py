"""Where a run keeps its warm start."""

from pathlib import Path

from appliance.store.folder import RunFolder


class WarmStartFolder:
    def __init__(self, run: RunFolder) -> None:
        self.path = run.path / "warm_start"
        self.settings = self.path / "settings.json"
        """What the rest was made with."""
        self.demonstrations = self.path / "demonstrations.jsonl"
        self.model = self.path / "model"
        """It exists only once it is whole."""
        self.error = self.path / "error.json"

    def result(self, step: str) -> Path:
        """A set-up step is done once this JSON file exists."""
        return self.path / f"{step}.json"
