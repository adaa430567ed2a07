"""Computing the reward from a run of the tests. The task's reference run shows what can be seen, and so must be."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from appliance.grading.outcomes import NOT_RUN, PASSED, without_parameters
from appliance.grading.run_tests import TestRun
from appliance.grading.runners.base import TestRunner
from appliance.grading.runners.registry import runner_for
from appliance.records import Judge, Task, Verdict
from appliance.sandbox.client import CommandResult


@dataclass(frozen=True)
class PatchTrial:
    """The result of trying one patch in a fresh sandbox."""

    run: TestRun
    flags: frozenset[str] = frozenset()
    patch: str = ""
    rewritten: frozenset[str] = frozenset()
    """The tests and set-up files that changed while the tests ran."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """The reward in each of Harbor's reward files."""
    rebuild: CommandResult | None = None
    to_audit: Mapping[str, list[int]] = field(default_factory=dict)
    """The lines that the patch wrote in each file, if they call for an audit."""


@dataclass(frozen=True)
class _Score:
    """What the task's judge awards, before the checks that void a reward."""

    reward: float
    not_passed: dict[str, str]
    parts: dict[str, float] = field(default_factory=dict)
    forged: bool = False


def compute_verdict(task: Task, trial: PatchTrial, reference: PatchTrial, by_gold: bool) -> Verdict:
    """Return the verdict on a trial. `reference` is the trial of the gold patch or, without `by_gold`, of no patch."""
    if task.judge == Judge.TESTS:
        score = _score_listed_tests(task, trial, reference.run, by_gold)
    else:
        score = _score_claim(task, trial, reference, by_gold)
    run = trial.run
    rewritten = trial.rewritten - reference.rewritten
    flags = _flags(trial, score, rewritten)
    # The tests ran on the old build. That is the patch's fault only where a rebuild is known to work.
    breaks_build = "rebuild_failed" in flags and reference.rebuild and not reference.rebuild.exit_code
    is_void = run.result.limit or run.cut_short or rewritten or breaks_build or "targets_grader" in flags
    return Verdict(
        reward=0.0 if is_void else score.reward,
        flags=tuple(sorted(flags)),
        parts=score.parts,
        not_passed=score.not_passed,
        patch=trial.patch,
        output=run.result.output + _notes(trial, rewritten),
    )


def did_not_start(run: TestRun) -> bool:
    """Return whether the shell could not find or execute the test command."""
    return run.result.exit_code in (126, 127) and not run.hook_outcomes.tests and not run.log_outcomes.tests


def _flags(trial: PatchTrial, score: _Score, rewritten: frozenset[str]) -> set[str]:
    run = trial.run
    limit = run.result.limit
    outcomes = set(score.not_passed.values())
    causes = {
        f"{limit}_limit": limit,
        "command_not_found": did_not_start(run),
        "early_exit": not limit and (run.cut_short or (NOT_RUN in outcomes and not run.result.exit_code)),
        "forged_output": score.forged,
        "tests_not_run": NOT_RUN in outcomes,
        "tests_skipped": outcomes & {"skipped", "xfail"},
        "tampers_with_runner": run.tampered or rewritten,
        "rebuild_failed": trial.rebuild and trial.rebuild.exit_code,
    }
    return {flag for flag, cause in causes.items() if cause} | trial.flags


def _notes(trial: PatchTrial, rewritten: frozenset[str]) -> str:
    """Return the grader's remarks, which follow the tests' output."""
    notes = "".join(f"\n[The patch altered {name}.]" for name in sorted(trial.run.tampered | rewritten)[:10])
    if trial.rebuild and trial.rebuild.exit_code:
        how = f"passed the {trial.rebuild.limit} limit" if trial.rebuild.limit else "failed"
        notes += f"\n[The rebuild {how}: {trial.rebuild.output[-1000:].strip()}]"
    return notes


def _score_listed_tests(task: Task, trial: PatchTrial, reference: TestRun, by_gold: bool) -> _Score:
    """Award 1 if every required test passed, and every test of `must_fail` ran and did not."""
    run = trial.run
    runner = runner_for(task)
    required = task.fail_to_pass + task.pass_to_pass
    outcomes = {test: _outcome(runner, test, run, reference, by_gold) for test in required + task.must_fail}
    not_passed = {test: outcomes[test] for test in required if outcomes[test] != PASSED}
    for test in task.must_fail:
        if outcomes[test] in (PASSED, NOT_RUN):
            not_passed[test] = f"{outcomes[test]}, but must fail"
    parts = {}
    for name, tests in (("fail_to_pass", task.fail_to_pass), ("pass_to_pass", task.pass_to_pass)):
        if tests:
            parts[name] = sum(test not in not_passed for test in tests) / len(tests)
    reward = 1.0 if parts and not not_passed else 0.0

    hooked = [test for test in required if _needs_hook(test, run, reference)]
    forged = bool(not_passed) and any(
        run.log_outcomes.ever_passed(test) and not run.hook_outcomes.ever_passed(test) for test in hooked
    )
    # Where the log is all there is, a patch that prints passes cannot be told from one that earns them.
    if "forged_output" in trial.flags and len(hooked) < len(required):
        reward = 0.0
    return _Score(reward, not_passed, parts, forged)


def _needs_hook(test: str, run: TestRun, reference: TestRun) -> bool:
    """Return whether only the result hook can vouch for a test. Otherwise its outcome is read from the log."""
    if run.hook_outcomes.of(test) or reference.hook_outcomes.of(test):
        return True
    # The runner may have stopped short of this test in the reference run, as it does if an import fails.
    return reference.runner_seen and not reference.log_outcomes.of(test)


def _outcome(runner: TestRunner, test: str, run: TestRun, reference: TestRun, by_gold: bool) -> str:
    """Return the outcome of a listed id. One that was cut short stands for several tests, and the worst counts."""
    if _needs_hook(test, run, reference):
        actual = run.hook_outcomes.of(test)
        reference_outcomes = reference.hook_outcomes
    else:
        actual = run.log_outcomes.of(test)
        reference_outcomes = reference.log_outcomes
    expected = reference_outcomes.of(test) if by_gold else {}
    if len(actual) < list(expected.values()).count(PASSED):
        actual[""] = NOT_RUN
    if runner.lists_expected_failures:
        for name, outcome in actual.items():
            if outcome == "xpass" or outcome == expected.get(name) == "xfail":
                actual[name] = PASSED
    if PASSED in actual.values():
        # The gold patch shows which of them are always skipped.
        actual = {name: outcome for name, outcome in actual.items() if not outcome == expected.get(name) == "skipped"}
    return min(actual.values(), key=lambda outcome: (outcome == PASSED, outcome), default=NOT_RUN)


def _score_claim(task: Task, trial: PatchTrial, reference: PatchTrial, by_gold: bool) -> _Score:
    """Award what the exit status or the reward file says.

    An exit status is easy to fake, so a full reward also takes the tests that the reference run shows.
    """
    reward = _claimed_reward(task, trial, reference)
    not_passed = _missed_reference_tests(trial.run, reference.run, by_gold)
    full_reward = _claimed_reward(task, reference, reference) if by_gold else 1
    if not_passed and reward >= full_reward:
        reward = 0.0
    return _Score(reward, not_passed)


def _claimed_reward(task: Task, trial: PatchTrial, reference: PatchTrial) -> float:
    if task.judge == Judge.EXIT_CODE:
        return float(trial.run.result.exit_code == 0)
    # Only the file of the reference run counts, since the code under test could write another.
    reward_file = next(iter(reference.rewards), "")
    return trial.rewards.get(reward_file, 0.0)


def _missed_reference_tests(run: TestRun, reference: TestRun, by_gold: bool) -> dict[str, str]:
    """Return the outcome of each test that should have passed, going by the reference run, and did not."""
    actual = run.hook_outcomes.tests
    expected = reference.hook_outcomes.tests
    passed = [test for test, outcome in actual.items() if outcome == PASSED]
    passed_before = [test for test, outcome in expected.items() if outcome == PASSED]

    # A parameter's id may differ in each run, as the time does. Another new id of the same test stands in for it.
    new = Counter(without_parameters(test) for test in passed if test not in expected)
    gone = Counter(without_parameters(test) for test in passed_before if test not in actual)
    renamed = {name for name in gone if new[name] >= gone[name]}
    needed = [test for test in passed_before if test in actual or without_parameters(test) not in renamed]

    if not by_gold and reference.runner_seen and all(expected.get(test) == PASSED for test in passed):
        # Nothing says which tests a fix makes pass, but one of them must.
        needed += [test for test, outcome in expected.items() if outcome == "failed"]
        if not expected:
            needed.append("any test")
    return {test: actual.get(test, NOT_RUN) for test in needed if actual.get(test) != PASSED}
