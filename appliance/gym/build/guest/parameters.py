"""A pytest plug-in that records the arguments of the parametrised tests that fail."""

import json
import os
from typing import Any

from .values import value_as_code

# A pytest that the tests start themselves must not load it.
os.environ.pop("PYTEST_PLUGINS", None)
_ANSWER_FILE = os.environ.pop("APPLIANCE_PARAMETERS", "")
_failed_tests: set[str] = set()


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        _failed_tests.add(report.nodeid)


def pytest_sessionfinish(session: Any) -> None:
    arguments_by_test = {}
    for item in getattr(session, "items", ()):
        if item.nodeid in _failed_tests and hasattr(item, "callspec"):
            scope = getattr(getattr(item, "module", None), "__dict__", {})
            arguments = {name: value_as_code(value, scope) for name, value in item.callspec.params.items()}
            if all(arguments.values()):
                arguments_by_test[item.nodeid] = arguments
    with open(_ANSWER_FILE, "w") as file:
        json.dump(arguments_by_test, file)
