"""What the grader needs to know of a test runner, on the host. What runs in the test process is in `grading/hooks`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from appliance.grading.outcomes import Outcomes, Report
from appliance.records import Dialect, Task

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MAX_LINE = 4096


@dataclass(frozen=True, kw_only=True)
class ScreeningRules:
    """How to recognise the parts of a patch that change what a test runner does.

    The rules of all runners hold in every task, because a task's command may start any of them.
    """

    file_names: tuple[str, ...] = ()
    """The names of its configuration files, in any folder."""
    paths: tuple[str, ...] = ()
    """Its own source files, where a repository holds them."""
    stems: tuple[str, ...] = ()
    """The names of its scripts and folders, with any ending and in any folder."""
    plugin_modules: tuple[str, ...] = ()
    """The Python modules that it loads by itself wherever it finds them, and that can rewrite its outcomes."""
    imports: tuple[str, ...] = ()
    """The top-level Python modules that it imports. A new file may not shadow them."""
    import_prefixes: tuple[str, ...] = ()
    setup_cfg_sections: tuple[str, ...] = ()
    """How the names of its sections in setup.cfg begin."""
    pyproject_tools: tuple[str, ...] = ()
    """Its tables under `[tool]` in pyproject.toml."""
    test_file_patterns: tuple[str, ...] = ()
    """Regular expressions for the names of the files that it collects tests from."""
    pass_markers: tuple[str, ...] = ()
    """What its log says of a test that passed. A patch that holds this and the name of a test is flagged."""


class TestRunner(ABC):
    """A test runner: which tasks it runs, how to read its log, and how tasks spell the names of its tests."""

    __test__ = False  # The name would make pytest collect the class.

    dialect: ClassVar[Dialect | None] = None
    """The dialect of its tasks. A runner that has none overrides `handles`."""
    screening: ClassVar[ScreeningRules] = ScreeningRules()
    lists_expected_failures: ClassVar[bool] = False
    """Whether its tasks list tests that are marked as expected to fail among those that must pass."""

    def handles(self, task: Task) -> bool:
        """Return whether this runner runs the task's tests."""
        return task.dialect == self.dialect

    @abstractmethod
    def parse_lines(self, lines: Iterable[str]) -> Iterator[Report]:
        """Yield each outcome in a log. The lines come stripped and without colours."""

    @abstractmethod
    def log_line(self, test_id: str, passed: bool) -> str:
        """Return the line that the runner would log for a test. The exploit suite forges logs with it."""

    def spellings(self, name: str) -> Iterable[str]:
        """Return the ids, besides `name` itself, that a task may have for a test that was reported as `name`."""
        return ()

    def fallback_id(self, test_id: str) -> str | None:
        """Return another id to look up when no reported test has `test_id`."""
        return None

    def report_setup(self, task: Task) -> str:
        """Return shell lines that make the runner log every test that passes.

        They are run before the test command, and only if the result hook did not see a runner without them.
        """
        return ""

    def failure_message(self, output: str, test_id: str) -> str:
        """Return the line of the output that best says why a test failed, or "" if the output is empty."""
        lines = output.strip().splitlines()
        return lines[-1] if lines else ""

    def outcomes(self, reports: Iterable[Report]) -> Outcomes:
        """Index reported outcomes by this runner's spellings."""
        return Outcomes(reports, self.spellings, self.fallback_id)

    def read_log(self, output: str) -> Outcomes:
        """Return the outcomes in a test command's output. They count for tests that the result hook does not see."""
        lines = (line[:_MAX_LINE].strip() for line in _COLOUR.sub("", output).split("\n"))
        return self.outcomes(self.parse_lines(lines))
