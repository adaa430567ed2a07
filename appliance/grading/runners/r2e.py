"""R2E-Gym's `run_tests.sh`."""

from collections.abc import Iterator

from appliance.grading.runners.base import ScreeningRules
from appliance.grading.runners.pytest import PublicPytestRunner
from appliance.records import Dialect


class R2ERunner(PublicPytestRunner):
    """R2E-Gym's test script. It logs as pytest does, and its tasks name a test `Class.method`, without the file."""

    dialect = Dialect.R2E
    screening = ScreeningRules(stems=("run_tests",))

    def log_line(self, test_id: str, passed: bool) -> str:
        return super().log_line(f"test.py::{test_id}", passed)

    def spellings(self, name: str) -> Iterator[str]:
        yield ".".join(name.split("::")[1:]).partition(" - ")[0]
