"""Which tests a run skipped, and why."""

import re
from collections import Counter

from appliance.grading.run_tests import TestRun
from appliance.gym.build.project_tests import tests_with
from appliance.utils.text import one_line

_BY_PYTEST = re.compile(r"(?m)^SKIPPED \[(\d+)\] .+?(?::\d+)?: (.*)$")
_BY_UNITTEST = re.compile(r"""(?m)\.\.\. skipped ['"](.*)['"]$""")
_MOST_REASONS = 5


def with_skip_reasons(command: str) -> str:
    """`command`, such that any pytest in it prints why it skips."""
    return f'export PYTEST_ADDOPTS="-rfEs ${{PYTEST_ADDOPTS-}}"\n{command}'


def skip_reasons(run: TestRun) -> Counter[str]:
    """How many tests were skipped for each reason. A file that is skipped whole counts once."""
    reasons = Counter(_BY_UNITTEST.findall(run.result.output))
    for count, reason in _BY_PYTEST.findall(run.result.output):
        reasons[reason.strip()] += int(count)
    reasons["the runner gives no reason"] = len(tests_with(run, "skipped")) - reasons.total()
    return +reasons


def skip_note(reasons: Counter[str]) -> str:
    listed = [f"{one_line(reason, 120)} ({count})" for reason, count in reasons.most_common(_MOST_REASONS)]
    if len(reasons) > _MOST_REASONS:
        listed.append(f"and {len(reasons) - _MOST_REASONS} more reasons")
    return f"Skipped tests: {reasons.total()}. Why: {'; '.join(listed)}."
