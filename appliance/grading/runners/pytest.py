"""pytest, with the exact ids of our own tasks and with the ids that public data sets took from its log."""

import re
from collections.abc import Iterable, Iterator
from typing import ClassVar

from appliance.grading.outcomes import PASSED, Report
from appliance.grading.runners.base import ScreeningRules, TestRunner
from appliance.records import Dialect, Judge, Task

_STATUS = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_SUMMARY_LINE = re.compile(rf"({_STATUS}) (\S.*)")
_VERBOSE_LINE = re.compile(rf"(\S+::.+?)(?: <- \S+)? ({_STATUS})(?: \(.*\))?(?: +\[ *\d+%\])?")
_SECTION_TITLE = re.compile(r"(?m)^_+ (.+) _+$")


class PytestRunner(TestRunner):
    """pytest, for tasks whose ids are exactly what the runner reports.

    Such a task may also use unittest, which the result hook sees, or a script that prints `PASSED name`.
    """

    dialect: ClassVar[Dialect] = Dialect.EXACT
    screening = ScreeningRules(
        file_names=("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
        plugin_modules=("conftest",),
        imports=(
            "pytest",
            "_pytest",
            "py",
            "pluggy",
            "iniconfig",
            "packaging",
            "pygments",
            "tomli",
            "exceptiongroup",
            "attr",
            "xdist",
            "execnet",
        ),
        import_prefixes=("pytest_",),
        setup_cfg_sections=("tool:pytest", "pytest"),
        pyproject_tools=("pytest",),
        test_file_patterns=(r"test_.*\.py", r".*_test\.py"),
        pass_markers=("PASSED",),
    )

    def parse_lines(self, lines: Iterable[str]) -> Iterator[Report]:
        for line in lines:
            if match := _SUMMARY_LINE.fullmatch(line):
                outcome = match[1].lower()
                rest = match[2]
                yield outcome, [rest]
                if outcome != PASSED:
                    # A message may follow " - ", and an id may hold " - " too, so any dash may end the id.
                    for dash in re.finditer(" - ", rest):
                        yield outcome, [rest[: dash.start()]]
            elif "::" in line and re.search(_STATUS, line) and (match := _VERBOSE_LINE.fullmatch(line)):
                yield match[2].lower(), [match[1]]

    def log_line(self, test_id: str, passed: bool) -> str:
        return f"PASSED {test_id}" if passed else f"FAILED {test_id}"

    def spellings(self, name: str) -> Iterator[str]:
        # An id that ends inside its brackets was cut at a space by the tool that made the task.
        first_word = name.partition(" ")[0]
        if "[" in first_word and not first_word.endswith("]"):
            yield first_word

    def report_setup(self, task: Task) -> str:
        # Tasks with an image keep their makers' options, with which the log names every test.
        if task.image or task.judge != Judge.TESTS or not any("::" in test for test in task.fail_to_pass):
            return ""
        # This asks for all of the summary but the output of the tests that pass, which can be long.
        return "export PYTEST_ADDOPTS=-rap\n"

    def failure_message(self, output: str, test_id: str) -> str:
        """Return the first line that pytest marks with `E` in the test's section, or in that of a collection error."""
        preamble, *sections = _SECTION_TITLE.split(output)
        name = test_id.partition("::")[2].replace("::", ".") or test_id
        titled = zip(sections[::2], sections[1::2], strict=True)
        relevant = [text for title, text in titled if name in title or "collecting" in title]
        for text in [*relevant, preamble]:
            for line in text.splitlines():
                if line.startswith("E  "):
                    return line[1:]
        return super().failure_message(output, test_id)


class PublicPytestRunner(PytestRunner):
    """pytest, for SWE-bench and its descendants, whose ids carry the quirks of their makers' log parsers."""

    dialect = Dialect.PYTEST
    lists_expected_failures = True

    def spellings(self, name: str) -> Iterator[str]:
        numbered_buttons = name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
        for variant in {name, numbered_buttons, name.replace("::()::", "::")}:
            words = variant.split() or [""]
            yield from (variant, " ".join(words), words[0], _without_folders(words[0]))

    def report_setup(self, task: Task) -> str:
        """Return nothing: public tasks keep their makers' options, with which the log names every test."""
        return ""


def _without_folders(name: str) -> str:
    """Shorten a parameter that is a path to its last part, as the ids of requests, pylint and pydicom do."""
    test, _, rest = name.partition("[")
    parameter, bracket, _ = rest.rpartition("]")
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{test}[{parameter}]" if bracket else name
