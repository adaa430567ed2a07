"""Telling a test that does not exist, such as a mistyped one, from one that the runner did not get to."""

import shlex
from collections.abc import Sequence

from appliance.grading.outcomes import without_parameters
from appliance.grading.run_tests import TestRun
from appliance.records import Task
from appliance.sandbox.client import Sandbox

_MAX_SEARCHES = 200


async def absent_tests(sandbox: Sandbox, task: Task, tests: Sequence[str], run: TestRun) -> list[str]:
    """Return those of `tests` that `run` did not report and that no file names. The sandbox holds the hidden tests."""
    reported = {without_parameters(test) for test in (*run.hook_outcomes.tests, *run.log_outcomes.tests)}
    unreported = [test for test in tests if not (run.hook_outcomes.of(test) or run.log_outcomes.of(test))]
    functions = list(dict.fromkeys(map(without_parameters, unreported)))
    absent = set()
    for function in functions[:_MAX_SEARCHES]:
        # A function that did run has shown all its parameters.
        if function in reported or not await _may_exist(sandbox, task, function):
            absent.add(function)
    return [test for test in unreported if without_parameters(test) in absent]


async def _may_exist(sandbox: Sandbox, task: Task, test: str) -> bool:
    """Return whether the test's file exists, and its name occurs in the repository or in the test command."""
    location, _, last_part = test.rpartition("::")
    file = location.partition("::")[0]
    name = last_part.partition(" (")[0].rpartition(".")[2]
    if not name or name in task.test_command:
        return True
    # The id may be relative to another folder, and the test may be inherited from another file.
    path = file.replace("../", "").lstrip("/")
    if path.endswith(".py") and not (await sandbox.read_file(path)).mode:
        (folders,) = await sandbox.call("folders_holding", path)
        if not folders:
            return False
    search = f"grep -RqwF --exclude-dir=.git -e {shlex.quote(name)} ."
    return (await sandbox.run(search)).exit_code != 1
