"""Where bugs can go, and an order of injected ones that spreads them over functions and kinds."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from appliance.gym.build.candidates import Candidate, Unfit, in_one_function
from appliance.gym.build.easy import KINDS, is_called_in, is_short
from appliance.gym.build.project_tests import ProjectTests, is_test_file
from appliance.gym.build.survey import Coverage
from appliance.records import FileChange
from appliance.tasks.starter.injector import Bug, bugs
from appliance.tasks.starter.mutations import MUTATIONS
from appliance.tasks.starter.source import Function, Source, parse_source

_TRIES_IN_A_FUNCTION = 16
_TEST_SECONDS = 10
"""A task's test files are those that run its function, and the one that runs most of its file, as far as they fit."""


@dataclass(frozen=True)
class Site:
    """A function that tests cover."""

    file: FileChange
    source: Source
    name: str
    covered: set[int]
    test_files: list[str]

    @property
    def function(self) -> Function:
        return self.source.functions[self.name]


def sites(bench: ProjectTests, survey: Coverage) -> list[Site]:
    found = []
    passing = {test.partition("::")[0] for test in survey.passing}
    for path, by_test in sorted(survey.lines.items()):
        runs = {test: set(lines) for test, lines in sorted(by_test.items()) if test in passing or not survey.pytest}
        if not (source := bench.source(path)):
            continue
        file, main = bench.file(path), max(runs, key=lambda test: len(runs[test]), default="")
        for name, function in source.functions.items():
            body = set(range(function.body[0].lineno, (function.end_lineno or 0) + 1))
            counts = {test: len(lines & body) for test, lines in runs.items() if test == main or lines & body}
            tests = _affordable(counts, survey.file_seconds)
            if covered := {line for test in tests for line in runs[test] & body}:
                found.append(Site(file, source, name, covered, tests))
    Random(0).shuffle(found)
    return found


def _easy_sites(bench: ProjectTests, survey: Coverage) -> list[Site]:
    """Short functions that a test calls by name, so that an example probably will."""
    tests = b"".join(bench.file(path).data for path in bench.python_files() if is_test_file(path))
    text = tests.decode(errors="replace")
    short = [site for site in sites(bench, survey) if is_short(site.source, site.function)]
    return [site for site in short if is_called_in(text, site.function.name)]


def easy_injected(bench: ProjectTests, survey: Coverage) -> Iterator[Candidate]:
    for candidate in injected(_easy_sites(bench, survey), KINDS):
        yield replace(candidate, example_calls=candidate.function_names[0])


def injected(places: list[Site], kinds: Collection[str] = tuple(MUTATIONS)) -> Iterator[Candidate]:
    """Round by round, one bug for each function, of the kind that has been used least."""
    used, left = Counter[str](), dict[int, list[Bug]]()
    for _ in range(_TRIES_IN_A_FUNCTION):
        for number, site in enumerate(places):
            if number not in left:
                left[number] = [bug for bug in bugs(site.source, site.function, kinds) if _runs(bug, site)]
                Random(site.name).shuffle(left[number])
            if not left[number]:
                continue
            left[number].remove(bug := min(left[number], key=lambda each: used[each.kind]))
            used[bug.kind] += 1
            if buggy := parse_source(bug.source):
                with suppress(Unfit):
                    yield in_one_function("injected", bug.kind, site.file, site.name, buggy, site.test_files)


def _runs(bug: Bug, site: Site) -> bool:
    return not site.covered.isdisjoint(range(bug.line, site.source.data.count(b"\n", 0, bug.end) + 2))


def _affordable(lines_run: dict[str, int], seconds: dict[str, float]) -> list[str]:
    chosen, spent = list[str](), 0.0
    for test in sorted(lines_run, key=lambda each: -lines_run[each]):
        if not chosen or spent + seconds[test] <= _TEST_SECONDS:
            chosen.append(test)
            spent += seconds[test]
    return chosen
