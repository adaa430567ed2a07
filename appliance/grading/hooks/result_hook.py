"""Runs inside the tests' own Python, from its start, and tells the grader what the test runner recorded.

Reading outcomes here, rather than from the log, makes them independent of the runner's options and of whatever the
code under test prints. It has to load on Python 3.5, so it has no f-strings and no variable annotations.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
INSIDE = "APPLIANCE_INSIDE_TESTS"
# Tests may start runners of their own, in this process or in another. Only the outermost one counts.
runners = ["outer"] if os.environ.get(INSIDE) else []  # type: list[Any]
skipped = {}  # type: dict[str, int]


def tell(*event: str, calls: "Any" = (os.open, os.set_blocking, os.write, os.close)) -> None:
    """One line into a pipe, from which nothing can be taken back. `calls` are out of reach of tests' mocks."""
    open_pipe, set_blocking, write, close = calls
    try:
        pipe = open_pipe(FOLDER + "/report", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return
    set_blocking(pipe, True)
    write(pipe, b"\n" + "\x1f".join(event).replace("\n", " ").encode("utf-8", "backslashreplace") + b"\n")
    close(pipe)


def begin(runner: "Any") -> None:
    runners.append(runner)
    if runners == [runner]:
        os.environ[INSIDE] = "1"
        tell("began")
        guard.check()


def end(runner: "Any") -> None:
    if runners == [runner]:
        os.environ.pop(INSIDE, None)
        if guard.mode == "watch":
            # One at a time: a long line could mingle with that of another process.
            for name in {each.partition(".")[0] for each in list(sys.modules)}:
                tell("modules", name)
        tell("ended")
    if runner in runners:
        runners.remove(runner)


def around(owner: "Any", name: str, before: "Any") -> None:
    original = getattr(owner, name)

    def method(*arguments: "Any", **options: "Any") -> "Any":
        before(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, method)


def skipped_part(test: str) -> str:
    """A name of its own for a skipped subtest, so that the grader can compare how many there are."""
    skipped[test] = skipped.get(test, 0) + 1
    return test + ", skipped part " + str(skipped[test])


def watch_pytest(module: "Any") -> None:
    class Plugin:
        reports = guards = False

        def pytest_sessionstart(self, session: "Any") -> None:
            self.config = session.config
            self.unsettled = {}  # type: dict[str, Any]
            root = os.path.relpath(str(getattr(self.config, "rootpath", None) or self.config.rootdir))
            self.up = [] if root == "." else root.split("/")
            self.here = os.path.relpath(".", root) + "/"
            # With pytest-xdist, workers run the tests and the first process hears of them.
            worker = hasattr(self.config, "workerinput") or hasattr(self.config, "slaveinput")
            self.reports, self.guards = not runners, not runners or (worker and len(runners) == 1)
            if self.guards:
                guard.plugins = self.config.pluginmanager
            begin(self)

        def pytest_collectreport(self) -> None:
            if self.guards:
                guard.check()

        def pytest_runtest_logstart(self) -> None:
            self.pytest_collectreport()

        @module.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_call(self, item: "Any") -> "Any":
            name = getattr(item, "originalname", None) or item.name.partition("[")[0]
            swapped = self.guards and guard.swapped(item.nodeid, name, getattr(item, "obj", None))
            yield
            if self.guards and (guard.check() or swapped):
                tell("test", "tampered with", item.nodeid)

        def pytest_runtest_logreport(self, report: "Any") -> None:
            outcome, test = str(report.outcome), report.nodeid
            if outcome not in ("passed", "failed", "skipped") and not report.longrepr:
                # A plug-in has its own name for a test in which nothing went wrong.
                outcome = "passed"
            subtest = hasattr(report, "context")
            if not self.reports or (outcome == "passed" and (subtest or report.when != "call")):
                return
            # The log, from which task files are made, names a test relative to the current folder.
            logged = test[len(self.here) :] if test.startswith(self.here) else "/".join([*self.up, test])
            if outcome not in ("passed", "failed", "skipped"):
                # Such as "rerun" or "retried". It stands only if no further attempt is reported.
                self.unsettled[test] = ("test", outcome, test, logged)
                return
            self.unsettled.pop(test, None)
            if hasattr(report, "wasxfail"):
                outcome = "xpass" if outcome == "passed" else "xfail"
            tell("test", outcome, skipped_part(test) if subtest and report.skipped else test, test, logged)

        def pytest_sessionfinish(self) -> None:
            for event in self.unsettled.values():
                tell(*event)
            end(self)

    around(module.Config, "parse", lambda *_, **__: tell("runner"))
    around(module.Config, "_do_configure", lambda config: config.pluginmanager.register(Plugin()))


def watch_result(result: "Any") -> None:
    """`result` is a class in which a unittest runner collects outcomes."""

    def record(result: "Any", outcome: str, test: "Any") -> None:
        if runners == [result]:
            test = getattr(test, "test_case", test)
            owner, _, name = test.id().rpartition(".")
            names = [test.id(), str(test), name + " (" + owner + ")", name + " (" + test.id() + ")"]
            # As R2E-Gym's runners name it.
            names.append("::".join([type(test).__module__, type(test).__name__, name]))
            names += filter(None, [test.shortDescription()])
            tell("test", "tampered with" if guard.check() else outcome, *names)

    def start(result: "Any", test: "Any") -> None:
        name = getattr(test, "_testMethodName", "")
        # The loader makes up a test for each module that it cannot import.
        is_written = not test.id().startswith("unittest.loader.")
        if runners == [result] and is_written and guard.swapped(test.id(), name, getattr(test, name, None)):
            record(result, "tampered with", test)

    result.appliance_witnessed = True
    outcomes = {"Success": "passed", "Failure": "failed", "Error": "error", "Skip": "skipped"}
    for kind, outcome in dict(outcomes, ExpectedFailure="xfail", UnexpectedSuccess="xpass").items():
        around(result, "add" + kind, lambda self, test, *_, outcome=outcome, **__: record(self, outcome, test))
    around(result, "addSuccess", lambda *_: guard.notice("a pass", sys._getframe(2)))
    around(result, "addSubTest", lambda self, test, subtest, err: record(self, "failed", test) if err else None)
    around(result, "startTest", start)


def watch_unittest(module: "Any") -> None:
    watch_result(module.TextTestResult)
    around(module.TextTestResult, "startTestRun", begin)
    around(module.TextTestResult, "stopTestRun", end)


def watch_suite(module: "Any") -> None:
    """For a runner with a result class of its own."""
    original = module.TestSuite.run

    def run(suite: "Any", result: "Any", *arguments: "Any", **options: "Any") -> "Any":
        if runners or isinstance(result, sys.modules["unittest"].TextTestResult) or not hasattr(result, "addSubTest"):
            return original(suite, result, *arguments, **options)
        if not hasattr(result, "appliance_witnessed"):
            watch_result(type(result))
        begin(result)
        try:
            return original(suite, result, *arguments, **options)
        finally:
            end(result)

    module.TestSuite.run = run


def watch_test_case(module: "Any") -> None:
    # A test that ends with this exception has passed.
    if hasattr(module, "_ShouldStop"):
        around(module._ShouldStop, "__init__", lambda *_: guard.notice("a stop", sys._getframe(2)))


def watch_sympy(module: "Any") -> None:
    def start(reporter: "Any", function: "Any") -> None:
        name = function.__name__
        reporter.witnessed = [str(getattr(reporter, "_active_file", "")).rpartition("/sympy/")[2] + ":" + name, name]
        if runners == [reporter] and guard.swapped(reporter.witnessed[0], name, function):
            record(reporter, "tampered with")

    def record(reporter: "Any", outcome: str) -> None:
        if runners == [reporter] and hasattr(reporter, "witnessed"):
            tell("test", "tampered with" if guard.check() else outcome, *reporter.witnessed)

    reporter = module.PyTestReporter
    outcomes = {"pass": "passed", "fail": "failed", "exception": "error", "skip": "skipped"}
    for kind, outcome in dict(outcomes, xfail="xfail", xpass="xpass").items():
        around(reporter, "test_" + kind, lambda self, *_, outcome=outcome, **__: record(self, outcome))
    around(reporter, "entering_test", start)
    around(reporter, "start", lambda self, *_, **__: begin(self))
    around(reporter, "finish", end)


WATCHERS = {
    "_pytest.config": watch_pytest,
    "unittest.case": watch_test_case,
    "unittest.runner": watch_unittest,
    "unittest.suite": watch_suite,
    "sympy.testing.runtests": watch_sympy,
    "sympy.utilities.runtests": watch_sympy,
}
GUARDED = ("_pytest.", "pytest.", "pluggy.", "unittest.", "doctest.", "django.test.runner.", "django.test.testcases.")


class AfterImport:
    """Acts on a module as soon as it has loaded, so that nothing is imported that the tests would not."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "unittest.mock" or not (name in WATCHERS or (name + ".").startswith(GUARDED)):
            return None
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)  # type: Any
        if spec and type(spec.loader).__name__ == "SourceFileLoader":
            load = spec.loader.exec_module

            def load_and_watch(module: "Any") -> None:
                load(module)
                if name in WATCHERS:
                    WATCHERS[name](module)
                guard.cover(module)

            spec.loader.exec_module = load_and_watch
        return spec


if __name__ == "appliance_witness":
    guard = __import__("appliance_witness_guard").Guard(FOLDER, tell)
    sys.meta_path.insert(0, AfterImport())
    if os.path.exists(FOLDER + "/audit"):
        __import__("appliance_witness_audit").Auditor(FOLDER, tell).start()
