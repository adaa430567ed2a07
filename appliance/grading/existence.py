"""Telling a test that does not exist, such as a mistyped one, from one that the runner did not get to."""

import shlex
from collections.abc import Sequence

from appliance.grading.run_tests import TestRun
from appliance.records import Task
from appliance.sandbox.client import Sandbox

_MOST_SEARCHES = 200


async def absent_tests(sandbox: Sandbox, task: Task, tests: Sequence[str], run: TestRun) -> list[str]:
    """Those of `tests` that `run` did not report and that the files do not name. The sandbox holds the hidden tests."""
    reported = {_without_parameters(test) for test in (*run.witnessed.tests, *run.logged.tests)}
    unseen = [test for test in tests if not (run.witnessed.of(test) or run.logged.of(test))]
    named: dict[str, bool] = {}
    for test in list(dict.fromkeys(map(_without_parameters, unseen)))[:_MOST_SEARCHES]:
        # A function that did run has shown all its parameters.
        named[test] = test not in reported and await _is_named(sandbox, task, test)
    return [test for test in unseen if not named.get(_without_parameters(test), True)]


def _without_parameters(test: str) -> str:
    return test.partition("[")[0]


async def _is_named(sandbox: Sandbox, task: Task, test: str) -> bool:
    file, _, inside = test.rpartition("::")
    file = file.partition("::")[0]
    name = inside.partition(" (")[0].rpartition(".")[2]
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
