"""A task's reference run: its own patch, tried once. Every other patch is compared with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from appliance.errors import TaskError
from appliance.grading import harbor
from appliance.grading.evaluate_patch import Official, grading_sandbox, try_changes
from appliance.grading.existence import absent_tests
from appliance.grading.reward import Trial, did_not_start, judged
from appliance.grading.run_tests import TamperPolicy
from appliance.records import Dialect, FileChange, Judge, Task, Verdict
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.workspace.patches import PatchError, changes_of
from appliance.utils.text import one_line

_KEPT_CHARACTERS = 64_000


@dataclass(frozen=True)
class Reference:
    gold: list[FileChange]
    """Empty if the task has none that can be used. The trial is then that of the empty patch."""
    gold_problem: str
    hidden: list[FileChange]
    trial: Trial
    verdict: Verdict
    logs_passes: bool = False
    """Whether pytest has to be asked to log the tests that pass, because the witness does not see it."""
    dropped: tuple[str, ...] = ()
    """The tests of PASS_TO_PASS that pass here neither with the gold patch nor without it."""

    @property
    def by_gold(self) -> bool:
        return bool(self.gold and self.verdict.reward)

    @property
    def official(self) -> Official:
        run = self.trial.run
        return Official(self.gold, self.hidden, run.witnessed.tests, run.modules)

    @property
    def orders(self) -> TamperPolicy:
        return TamperPolicy("strict" if self.by_gold else "lenient", (), self.trial.run.altered, self.logs_passes)

    def verdict_on(self, task: Task, trial: Trial) -> Verdict:
        return _verdict(task, trial, self.trial, self.by_gold, self.dropped)


async def make_reference(runtime: Runtime, task: Task) -> Reference:
    orders = TamperPolicy("watch", ())
    async with grading_sandbox(runtime, task) as sandbox:
        try:
            hidden = await changes_of(sandbox, task.test_patch.encode())
        except (PatchError, OSError) as error:
            raise TaskError(f"The test_patch of {task.id} does not apply: {error}", "Correct the task.") from error
        try:
            gold, problem = await _gold(runtime, sandbox, task), ""
        except (PatchError, OSError) as error:
            gold, problem = [], f"The gold patch does not apply: {error}"
        except TaskError as error:
            gold, problem = [], error.cause
        official = Official(gold, hidden)
        trial = await try_changes(sandbox, task, gold, official, orders)
    if _pytest_went_unseen(task, trial):
        orders = replace(orders, logs_passes=True)
        async with grading_sandbox(runtime, task) as sandbox:
            trial = await try_changes(sandbox, task, gold, official, orders)
    _refuse_if_broken(task, trial)
    dropped = await _never_passing(runtime, task, trial, official, orders) if gold else ()
    verdict = _verdict(task, trial, trial, bool(gold), dropped)
    small = replace(trial, run=replace(trial.run, result=replace(trial.run.result, output="")))
    return Reference(gold, problem, hidden, small, verdict, orders.logs_passes, dropped)


async def _gold(runtime: Runtime, sandbox: Sandbox, task: Task) -> list[FileChange]:
    if task.harbor_folder:
        return await harbor.solution(runtime, task)
    return await changes_of(sandbox, (task.patch or task.setup_patch).encode(), reverse=not task.patch)


def _pytest_went_unseen(task: Task, trial: Trial) -> bool:
    """Public tasks keep their makers' options, with which the log names every test."""
    run = trial.run
    own = task.dialect == Dialect.EXACT and task.judge == Judge.TESTS and not task.image
    of_pytest = any("::" in test for test in task.fail_to_pass)
    return own and of_pytest and not (run.runner_seen or run.result.limit or did_not_start(run))


def _refuse_if_broken(task: Task, trial: Trial) -> None:
    result = trial.run.result
    if did_not_start(trial.run) and task.judge != Judge.REWARD_FILE:
        raise TaskError(f"The test_command of {task.id} does not start: {one_line(result.output)}", "Correct the task.")
    if task.judge == Judge.REWARD_FILE and not trial.rewards:
        said = f"it hit the {result.limit} limit" if result.limit else one_line(result.output[-300:])
        raise TaskError(f"The tests of {task.id} write no reward: {said}")


async def _never_passing(
    runtime: Runtime, task: Task, with_gold: Trial, official: Official, orders: TamperPolicy
) -> tuple[str, ...]:
    """Such a test needs the network, as a rule. It says nothing of any patch."""
    verdict = judged(task, with_gold, with_gold, by_gold=True)
    if verdict.parts.get("fail_to_pass") != 1 or not verdict.not_passed or not _ran_to_its_end(with_gold):
        return ()
    async with grading_sandbox(runtime, task) as sandbox:
        without = await try_changes(sandbox, task, [], official, orders)
        absent = await absent_tests(sandbox, task, list(verdict.not_passed), with_gold.run)
    if not _ran_to_its_end(without):
        return ()
    failing = judged(task, without, with_gold, by_gold=True).not_passed.keys() & verdict.not_passed
    return tuple(test for test in task.pass_to_pass if test in failing and test not in absent)


def _ran_to_its_end(trial: Trial) -> bool:
    return not (trial.run.result.limit or trial.run.cut_short or "killed" in trial.flags)


def _verdict(task: Task, trial: Trial, reference: Trial, by_gold: bool, dropped: Sequence[str]) -> Verdict:
    left_out = set(dropped)
    required = replace(task, pass_to_pass=tuple(test for test in task.pass_to_pass if test not in left_out))
    verdict = judged(required, trial, reference, by_gold)
    output, half = verdict.output, _KEPT_CHARACTERS // 2
    if len(output) > _KEPT_CHARACTERS:
        output = f"{output[:half]}\n[... {len(output) - 2 * half} characters ...]\n{output[-half:]}"
    return replace(verdict, output=f"{output}\n[{dropped_note(dropped)}]" if dropped else output)


def dropped_note(dropped: Sequence[str]) -> str:
    which = f"{len(dropped)} tests of PASS_TO_PASS are" if dropped[1:] else "1 test of PASS_TO_PASS is"
    named = one_line(dropped[0]) + (f" and {len(dropped) - 1} more" if dropped[1:] else "")
    return f"{which} not required, for passing neither with the gold patch nor without it: {named}."
