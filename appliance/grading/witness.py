"""Runs inside the tests' own Python, from its start, and tells the grader what the test runner recorded.

Reading outcomes here, rather than from the log, makes them independent of the runner's options and of whatever the
code under test prints. It has to load on Python 3.5, so it has no f-strings and no variable annotations.
"""

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))


def tell(*event: object) -> None:
    """One line into a pipe, from which nothing can be taken back."""
    try:
        pipe = os.open(os.path.join(FOLDER, "report"), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return
    os.set_blocking(pipe, True)
    os.write(pipe, b"\n" + json.dumps(event).encode() + b"\n")
    os.close(pipe)


def around(owner: "Any", name: str, before: "Any") -> None:
    original = getattr(owner, name)

    def method(*arguments: "Any", **options: "Any") -> "Any":
        before(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, method)


class PytestWitness:
    """Some suites run pytest inside their tests. Only the outermost session counts."""

    session = None

    def pytest_sessionstart(self, session: "Any") -> None:
        if PytestWitness.session is None:
            PytestWitness.session, self.config = self, session.config
            tell("began")

    def pytest_runtest_logreport(self, report: "Any") -> None:
        if PytestWitness.session is self and (report.when == "call" or not report.passed):
            outcome = report.outcome
            if hasattr(report, "wasxfail"):
                outcome = "xpass" if report.passed else "xfail"
            if outcome != "rerun":
                # The log, from which task files are made, names a test relative to the current folder.
                tell("test", outcome, report.nodeid, self.config.cwd_relative_nodeid(report.nodeid))

    def pytest_sessionfinish(self) -> None:
        if PytestWitness.session is self:
            PytestWitness.session = None
            tell("ended")


def watch_pytest(module: "Any") -> None:
    around(module.Config, "_do_configure", lambda config: config.pluginmanager.register(PytestWitness()))


def watch_unittest(module: "Any") -> None:
    def record(outcome: str, test: "Any") -> None:
        if PytestWitness.session is None:
            test = getattr(test, "test_case", test)
            owner, _, name = test.id().rpartition(".")
            names = [test.id(), str(test), name + " (" + owner + ")", name + " (" + test.id() + ")"]
            tell("test", outcome, *[each for each in [*names, test.shortDescription()] if each])

    result = module.TextTestResult
    outcomes = {"Success": "passed", "Failure": "failed", "Error": "error", "Skip": "skipped"}
    for kind, outcome in dict(outcomes, ExpectedFailure="xfail", UnexpectedSuccess="xpass").items():
        around(result, "add" + kind, lambda _, test, *more, outcome=outcome, **named: record(outcome, test))
    around(result, "addSubTest", lambda _, test, subtest, err: record("failed", test) if err else None)
    around(result, "startTestRun", lambda _: tell("began"))
    around(result, "stopTestRun", lambda _: tell("ended"))


WATCHERS = {"_pytest.config": watch_pytest, "unittest.runner": watch_unittest}


class AfterImport:
    """Calls a module's watcher as soon as it has loaded, so that nothing is imported that the tests would not."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in WATCHERS:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_watch(module: "Any") -> None:
                load(module)
                WATCHERS[name](module)

            spec.loader.exec_module = load_and_watch  # type: ignore[method-assign]
        return spec


if __name__ == "appliance_witness":
    sys.meta_path.insert(0, AfterImport())
