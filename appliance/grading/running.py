"""Running a task's test command under the witness, and gathering what became of each test."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from appliance.grading.outcomes import merged, outcomes
from appliance.sandbox.client import CommandResult, Sandbox

_WITNESS = Path(__file__).with_name("witness.py").read_bytes()
# Without -rA, pytest's log names no test that passed.
_PRELUDE = "export PYTEST_ADDOPTS='-rA --color=no -p no:cacheprovider' APPLIANCE_WITNESS={folder}\n"


@dataclass(frozen=True)
class TestRun:
    result: CommandResult
    outcomes: dict[str, str]
    cut_short: bool
    """A test runner began, and its process ended before it did."""


async def run_tests(sandbox: Sandbox, command: str) -> TestRun:
    folder = await sandbox._side_folder({"appliance_witness.py": _WITNESS})
    result, report = await sandbox._run(_PRELUDE.format(folder=shlex.quote(folder)) + command, None, f"{folder}/report")
    events = []
    for line in report.split(b"\n"):
        with suppress(orjson.JSONDecodeError):
            if isinstance(event := orjson.loads(line), list) and event and all(isinstance(e, str) for e in event):
                events.append(event)
    if ["began"] not in events:
        return TestRun(result, outcomes(result.output), cut_short=False)
    seen = merged((test, event[1]) for event in events if event[0] == "test" for test in event[2:])
    return TestRun(result, seen, cut_short=["ended"] not in events)
