"""Where a run keeps its warm start."""

from pathlib import Path

from appliance.store.folder import RunFolder


class WarmStartFolder:
    """The paths of a run's warm start: its demonstrations, its fine-tuned model, and the result of each step."""

    def __init__(self, run: RunFolder) -> None:
        self.path = run.path / "warm_start"
        self.settings = self.path / "settings.json"
        """The recipe's settings under which the other files were made."""
        self.demonstrations = self.path / "demonstrations.jsonl"
        self.model = self.path / "model"
        """The fine-tuned model. The folder exists only once it is whole."""
        self.error = self.path / "error.json"

    def result(self, step: str) -> Path:
        """Return the path of a set-up step's JSON result. The step is done once that file exists."""
        return self.path / f"{step}.json"
