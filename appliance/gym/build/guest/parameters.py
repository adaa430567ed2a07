"""A pytest plug-in that writes down the arguments of the parametrised tests that fail."""

import json
import os
from typing import Any

from .values import written

# A pytest that the tests start themselves must not load it.
os.environ.pop("PYTEST_PLUGINS", None)
_OUT = os.environ.pop("APPLIANCE_PARAMETERS", "")
_failed: set[str] = set()


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        _failed.add(report.nodeid)


def pytest_sessionfinish(session: Any) -> None:
    found = {}
    for item in getattr(session, "items", ()):
        if item.nodeid in _failed and hasattr(item, "callspec"):
            scope = getattr(getattr(item, "module", None), "__dict__", {})
            arguments = {name: written(value, scope) for name, value in item.callspec.params.items()}
            if all(arguments.values()):
                found[item.nodeid] = arguments
    with open(_OUT, "w") as file:
        json.dump(found, file)
