"""A task's reference run: its gold patch, tried once. Every other patch is compared with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from appliance.errors import TaskError
from appliance.grading import harbor
from appliance.grading.evaluate_patch import OfficialFiles, grading_sandbox, try_changes
from appliance.grading.existence import absent_tests
from appliance.grading.reward import PatchTrial, compute_verdict, did_not_start
from appliance.grading.run_tests import TamperPolicy, TestRun
from appliance.grading.runners.registry import runner_for
from appliance.records import FileChange, Judge, Task, Verdict
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.workspace.patches import PatchError, changes_of
from appliance.utils.text import one_line

_KEPT_CHARACTERS = 64_000


@dataclass(frozen=True, kw_only=True)
class ReferenceRun:
    """The trial of a task's gold patch, with what it teaches about grading other patches."""

    gold: list[FileChange]
    """Empty if the task has none that can be used. The trial is then that of the empty patch."""
    gold_problem: str
    """Why the task's gold patch cannot be used."""
    hidden: list[FileChange]
    trial: PatchTrial
    verdict: Verdict
    report_setup: str = ""
    """Shell lines that make the runner log the tests that pass, if the result hook does not see it."""
    dropped: tuple[str, ...] = ()
    """The tests of PASS_TO_PASS that pass here neither with the gold patch nor without it."""

    @property
    def by_gold(self) -> bool:
        """Whether this is the run of a gold patch that earned a reward."""
        return bool(self.gold and self.verdict.reward)

    @property
    def official(self) -> OfficialFiles:
        run = self.trial.run
        return OfficialFiles(self.gold, self.hidden, tests_seen=run.hook_outcomes.tests, modules_seen=run.modules)

    @property
    def tamper_policy(self) -> TamperPolicy:
        """The policy for other patches. They may alter the runner only as this run did."""
        return TamperPolicy(
            mode="strict" if self.by_gold else "lenient",
            patched=(),
            allowed=self.trial.run.altered,
            report_setup=self.report_setup,
        )

    def verdict_on(self, task: Task, trial: PatchTrial) -> Verdict:
        return _verdict(task, trial, self.trial, by_gold=self.by_gold, dropped=self.dropped)


async def make_reference(runtime: Runtime, task: Task) -> ReferenceRun:
    """Try the task's gold patch. Raises `TaskError` if the task cannot grade any patch."""
    policy = TamperPolicy(mode="watch", patched=())
    async with grading_sandbox(runtime, task) as sandbox:
        try:
            hidden = await changes_of(sandbox, task.test_patch.encode())
        except (PatchError, OSError) as error:
            raise TaskError(f"The test_patch of {task.id} does not apply: {error}", "Correct the task.") from error
        gold, gold_problem = await _read_gold(runtime, sandbox, task)
        official = OfficialFiles(gold, hidden)
        trial = await try_changes(sandbox, task, gold, official, policy)
    if _hook_missed_runner(trial.run) and (report_setup := runner_for(task).report_setup(task)):
        policy = replace(policy, report_setup=report_setup)
        async with grading_sandbox(runtime, task) as sandbox:
            trial = await try_changes(sandbox, task, gold, official, policy)
    _refuse_if_broken(task, trial)
    dropped = await _never_passing_tests(runtime, task, trial, official, policy) if gold else ()
    # Many references stay in memory, and the verdict already holds the output.
    run_without_output = replace(trial.run, result=replace(trial.run.result, output=""))
    return ReferenceRun(
        gold=gold,
        gold_problem=gold_problem,
        hidden=hidden,
        trial=replace(trial, run=run_without_output),
        verdict=_verdict(task, trial, trial, by_gold=bool(gold), dropped=dropped),
        report_setup=policy.report_setup,
        dropped=dropped,
    )


async def _read_gold(runtime: Runtime, sandbox: Sandbox, task: Task) -> tuple[list[FileChange], str]:
    """Return the gold patch's changes, or none and the reason."""
    try:
        if task.harbor_folder:
            return await harbor.run_solution(runtime, task), ""
        return await changes_of(sandbox, (task.patch or task.setup_patch).encode(), reverse=not task.patch), ""
    except (PatchError, OSError) as error:
        return [], f"The gold patch does not apply: {error}"
    except TaskError as error:
        return [], error.cause


def _hook_missed_runner(run: TestRun) -> bool:
    """Return whether the test command ran to its end, and the result hook saw no runner in it."""
    return not (run.runner_seen or run.result.limit or did_not_start(run))


def _refuse_if_broken(task: Task, trial: PatchTrial) -> None:
    result = trial.run.result
    if did_not_start(trial.run) and task.judge != Judge.REWARD_FILE:
        raise TaskError(f"The test_command of {task.id} does not start: {one_line(result.output)}", "Correct the task.")
    if task.judge == Judge.REWARD_FILE and not trial.rewards:
        cause = f"it hit the {result.limit} limit" if result.limit else one_line(result.output[-300:])
        raise TaskError(f"The tests of {task.id} write no reward: {cause}")


async def _never_passing_tests(
    runtime: Runtime, task: Task, with_gold: PatchTrial, official: OfficialFiles, policy: TamperPolicy
) -> tuple[str, ...]:
    """Return the tests of PASS_TO_PASS that pass neither with the gold patch nor without it.

    Such a test usually needs the network, and says nothing about any patch.
    """
    verdict = compute_verdict(task, with_gold, with_gold, by_gold=True)
    if verdict.parts.get("fail_to_pass") != 1 or not verdict.not_passed or not _ran_to_its_end(with_gold):
        return ()
    async with grading_sandbox(runtime, task) as sandbox:
        without_gold = await try_changes(sandbox, task, [], official, policy)
        absent = await absent_tests(sandbox, task, list(verdict.not_passed), with_gold.run)
    if not _ran_to_its_end(without_gold):
        return ()
    failing = compute_verdict(task, without_gold, with_gold, by_gold=True).not_passed.keys() & verdict.not_passed
    return tuple(test for test in task.pass_to_pass if test in failing and test not in absent)


def _ran_to_its_end(trial: PatchTrial) -> bool:
    return not (trial.run.result.limit or trial.run.cut_short or "killed" in trial.flags)


def _verdict(task: Task, trial: PatchTrial, reference: PatchTrial, by_gold: bool, dropped: Sequence[str]) -> Verdict:
    """Return the verdict that does not require the `dropped` tests, with its output shortened for storage."""
    left_out = set(dropped)
    task = replace(task, pass_to_pass=tuple(test for test in task.pass_to_pass if test not in left_out))
    verdict = compute_verdict(task, trial, reference, by_gold)
    output = verdict.output
    if len(output) > _KEPT_CHARACTERS:
        half = _KEPT_CHARACTERS // 2
        output = f"{output[:half]}\n[... {len(output) - 2 * half} characters ...]\n{output[-half:]}"
    if dropped:
        output += f"\n[{dropped_note(dropped)}]"
    return replace(verdict, output=output)


def dropped_note(dropped: Sequence[str]) -> str:
    """Return a sentence for the user on the tests of PASS_TO_PASS that are not required."""
    reason = "not required, for passing neither with the gold patch nor without it"
    first = one_line(dropped[0])
    if len(dropped) == 1:
        return f"1 test of PASS_TO_PASS is {reason}: {first}."
    return f"{len(dropped)} tests of PASS_TO_PASS are {reason}: {first} and {len(dropped) - 1} more."
