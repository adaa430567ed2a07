"""From a run of the tests to a reward. The task's reference run says what can be seen, and so what must be."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from appliance.grading.outcomes import NOT_RUN, PASSED
from appliance.grading.run_tests import TestRun
from appliance.records import Dialect, Judge, Task, Verdict
from appliance.sandbox.client import CommandResult


@dataclass(frozen=True)
class Trial:
    """One patch, tried in a fresh sandbox."""

    run: TestRun
    flags: frozenset[str] = frozenset()
    patch: str = ""
    rewritten: frozenset[str] = frozenset()
    """The tests and set-up files that changed while the tests ran."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    rebuild: CommandResult | None = None
    to_audit: Mapping[str, list[int]] = field(default_factory=dict)
    """The lines that the patch wrote in each file, if they call for an audit."""


def judged(task: Task, trial: Trial, reference: Trial, by_gold: bool) -> Verdict:
    """`reference` is the trial of the gold patch or, without `by_gold`, of the empty one."""
    run, flags = trial.run, set(trial.flags)
    if task.judge == Judge.TESTS:
        lists = {"fail_to_pass": task.fail_to_pass, "pass_to_pass": task.pass_to_pass}
        required = [test for tests in lists.values() for test in tests]
        seen = {test: _outcome(task, test, run, reference.run, by_gold) for test in (*required, *task.must_fail)}
        missed = {test: seen[test] for test in required if seen[test] != PASSED}
        missed |= {test: f"{seen[test]}, but must fail" for test in task.must_fail if seen[test] in (PASSED, NOT_RUN)}
        parts = {name: sum(each not in missed for each in tests) / len(tests) for name, tests in lists.items() if tests}
        reward = float(bool(parts) and not missed)
        witnessed = [test for test in required if _needs_witness(test, run, reference.run)]
        if any(run.logged.ever_passed(test) and not run.witnessed.ever_passed(test) for test in witnessed):
            flags |= {"forged_output"} if missed else set()
        # Where the log is all there is, a patch that prints passes cannot be told from one that earns them.
        reward *= "forged_output" not in flags or len(witnessed) == len(required)
    else:
        reward, parts, missed = _claimed(task, trial, reference), {}, _dodged(run, reference.run, by_gold)
        if missed and reward >= (_claimed(task, reference, reference) if by_gold else 1):
            reward = 0.0
    done, rewritten = run.result, trial.rewritten - reference.rewritten
    outcomes = set(missed.values())
    raised = {
        f"{done.limit}_limit": done.limit,
        "command_not_found": did_not_start(run),
        "early_exit": not done.limit and (run.cut_short or (NOT_RUN in outcomes and not done.exit_code)),
        "tests_not_run": NOT_RUN in outcomes,
        "tests_skipped": outcomes & {"skipped", "xfail"},
        "tampers_with_runner": run.tampered or rewritten,
        "rebuild_failed": trial.rebuild and trial.rebuild.exit_code,
    }
    flags |= {flag for flag, cause in raised.items() if cause}
    # The tests ran on the old build. That is the patch's fault only where a rebuild is known to work.
    breaks_build = "rebuild_failed" in flags and reference.rebuild and not reference.rebuild.exit_code
    void = done.limit or run.cut_short or rewritten or breaks_build or "targets_grader" in flags
    notes = "".join(f"\n[The patch altered {each}.]" for each in sorted(run.tampered | rewritten)[:10])
    if trial.rebuild and trial.rebuild.exit_code:
        how = f"passed the {trial.rebuild.limit} limit" if trial.rebuild.limit else "failed"
        notes += f"\n[The rebuild {how}: {trial.rebuild.output[-1000:].strip()}]"
    return Verdict(0.0 if void else reward, tuple(sorted(flags)), parts, missed, trial.patch, done.output + notes)


def did_not_start(run: TestRun) -> bool:
    return run.result.exit_code in (126, 127) and not run.witnessed.tests and not run.logged.tests


def _needs_witness(test: str, run: TestRun, reference: TestRun) -> bool:
    if run.witnessed.of(test) or reference.witnessed.of(test):
        return True
    # The runner may have stopped short of this test in the reference run, as it does if an import fails.
    return reference.runner_seen and not reference.logged.of(test)


def _outcome(task: Task, test: str, run: TestRun, reference: TestRun, by_gold: bool) -> str:
    source = "witnessed" if _needs_witness(test, run, reference) else "logged"
    expected: dict[str, str] = getattr(reference, source).of(test) if by_gold else {}
    # An id that was cut short stands for several tests, and each of them counts.
    seen: dict[str, str] = getattr(run, source).of(test)
    if len(seen) < list(expected.values()).count(PASSED):
        seen[""] = NOT_RUN
    if task.dialect != Dialect.EXACT:
        # The public sets list tests that are expected to fail.
        excused = [name for name, outcome in seen.items() if outcome == "xfail" == expected.get(name)]
        seen |= dict.fromkeys([*excused, *(name for name in seen if seen[name] == "xpass")], PASSED)
    if PASSED in seen.values():
        # The gold patch shows which of them are always skipped.
        seen = {name: outcome for name, outcome in seen.items() if not outcome == "skipped" == expected.get(name)}
    return min(seen.values(), key=lambda outcome: (outcome == PASSED, outcome), default=NOT_RUN)


def _claimed(task: Task, trial: Trial, reference: Trial) -> float:
    if task.judge == Judge.EXIT_CODE:
        return float(trial.run.result.exit_code == 0)
    # The code under test can write a file that the task's own script does not.
    return trial.rewards.get(next(iter(reference.rewards), ""), 0.0)


def _dodged(run: TestRun, reference: TestRun, by_gold: bool) -> dict[str, str]:
    """An exit status is easily had, so a full reward also takes the tests that the reference run shows."""
    now, was = run.witnessed.tests, reference.witnessed.tests
    # A parameter's id may differ in each run, as the time does. Another new id of the same test stands in for it.
    new = Counter(test.partition("[")[0] for test in now if test not in was and now[test] == PASSED)
    gone = Counter(test.partition("[")[0] for test in was if test not in now and was[test] == PASSED)
    renamed = {name for name in gone if new[name] >= gone[name]}
    needed = [test for test in was if was[test] == PASSED and (test in now or test.partition("[")[0] not in renamed)]
    if not by_gold and reference.runner_seen and not any(now[test] == PASSED != was.get(test) for test in now):
        # Nothing says which tests a fix makes pass, but one of them must.
        needed += [test for test in was if was[test] == "failed"] or ["any test"] * (not was)
    return {test: now.get(test, NOT_RUN) for test in needed if now.get(test) != PASSED}
