"""The list of test runners."""

from dataclasses import fields
from functools import cache

from appliance.grading.runners.base import ScreeningRules, TestRunner
from appliance.grading.runners.pytest import PublicPytestRunner, PytestRunner
from appliance.grading.runners.r2e import R2ERunner
from appliance.grading.runners.sympy import SympyRunner
from appliance.grading.runners.unittest import UnittestRunner
from appliance.records import Task

RUNNERS: tuple[TestRunner, ...] = (
    UnittestRunner(),
    SympyRunner(),
    R2ERunner(),
    PublicPytestRunner(),
    PytestRunner(),
)
"""The first that handles a task runs it. `PytestRunner` takes every task in our own format, so it stays last."""


def runner_for(task: Task) -> TestRunner:
    return next(runner for runner in RUNNERS if runner.handles(task))


def screening_rules() -> ScreeningRules:
    """Return the rules of all runners together."""
    return _merge_rules(RUNNERS)


@cache
def _merge_rules(runners: tuple[TestRunner, ...]) -> ScreeningRules:
    merged = {}
    for field in fields(ScreeningRules):
        values = {value for runner in runners for value in getattr(runner.screening, field.name)}
        merged[field.name] = tuple(sorted(values))
    return ScreeningRules(**merged)
