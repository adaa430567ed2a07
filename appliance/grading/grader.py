"""Runs the hidden tests on a patch, in a fresh sandbox. The reward is 1 only if every required test is seen to pass."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from appliance.errors import TaskError
from appliance.grading.outcomes import PASSED
from appliance.grading.patches import PatchError, applied, difference, touched_paths
from appliance.grading.running import run_tests
from appliance.records import FileChange, Task, Verdict
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.text import one_line

_SHELL_FAILURES = (126, 127)
_KEPT_CHARACTERS = 64_000
_CACHED_VERDICTS = 1024


class Grader:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()

    async def grade(self, task: Task, changes: Sequence[FileChange]) -> Verdict:
        """Episodes often end in the same files, and then share a verdict."""
        key = hashlib.sha256(repr((task, changes)).encode()).digest()
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        async with self._runtime.open(task) as sandbox:
            verdict = await _judge(sandbox, task, changes)
        if "command_not_found" in verdict.flags:
            # This raises if the command fails without the patch too.
            await self.grade(task, [])
        # A time-out may owe something to a busy machine, so it is not handed on.
        if "time_limit" not in verdict.flags:
            self._verdicts[key] = verdict
            if len(self._verdicts) > _CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    async def grade_patch(self, task: Task, patch: bytes) -> Verdict:
        async with self._runtime.open(task) as sandbox:
            try:
                changes = await _changes_of(sandbox, patch)
            except (PatchError, OSError) as error:
                return Verdict(0.0, ("patch_does_not_apply",), output=str(error))
            return await _judge(sandbox, task, changes)


async def _changes_of(sandbox: Sandbox, patch: bytes) -> list[FileChange]:
    if not patch.strip():
        return []
    originals = [await sandbox._read(path) for path in await asyncio.to_thread(touched_paths, patch)]
    try:
        return await asyncio.to_thread(applied, patch, originals)
    except PatchError:
        # An editor may have changed the line endings of the patch itself.
        if b"\r\n" not in patch:
            raise
    return await _changes_of(sandbox, patch.replace(b"\r\n", b"\n"))


async def _judge(sandbox: Sandbox, task: Task, changes: Sequence[FileChange]) -> Verdict:
    try:
        hidden = await _changes_of(sandbox, task.test_patch.encode())
        # Test files that the repository already had are put back too.
        named = {test.partition("::")[0] for test in task.fail_to_pass + task.pass_to_pass if "::" in test}
        named -= {change.path for change in hidden}
        hidden += [await sandbox._read(change.path) for change in changes if change.path in named]
    except (PatchError, OSError) as error:
        raise TaskError(f"The test_patch of {task.id} does not apply: {error}", "Correct the task.") from error
    try:
        before = [await sandbox._read(change.path) for change in changes]
        changed = [after for after, original in zip(changes, before, strict=True) if after != original]
        patch = await asyncio.to_thread(difference, before, changes) if changed else ""
        await sandbox._apply(changed)
        await sandbox._apply(hidden)
    except (PatchError, OSError) as error:
        return Verdict(0.0, ("patch_does_not_apply",), output=str(error))
    run = await run_tests(sandbox, task.test_command)
    done, verdict = run.result, _verdict(task, run.outcomes)
    if done.exit_code in _SHELL_FAILURES and not run.outcomes and not changed:
        raise TaskError(f"The test_command of {task.id} does not start: {one_line(done.output)}", "Correct the task.")
    flags = {
        "empty_patch": not changed,
        "touches_tests": bool({each.path for each in changed} & {each.path for each in hidden}),
        f"{done.limit}_limit": bool(done.limit),
        "command_not_found": done.exit_code in _SHELL_FAILURES and not run.outcomes,
        "early_exit": run.cut_short and not done.limit,
        "tests_not_run": "not run" in verdict.not_passed.values(),
    }
    return replace(
        verdict,
        reward=0.0 if done.limit or run.cut_short else verdict.reward,
        flags=tuple(flag for flag, raised in flags.items() if raised),
        patch=patch,
        output=_clipped(done.output),
    )


def _verdict(task: Task, seen: dict[str, str]) -> Verdict:
    lists = {"fail_to_pass": task.fail_to_pass, "pass_to_pass": task.pass_to_pass}
    missed = {test: seen.get(test, "not run") for tests in lists.values() for test in tests if seen.get(test) != PASSED}
    parts = {name: sum(test not in missed for test in tests) / len(tests) for name, tests in lists.items() if tests}
    return Verdict(reward=float(bool(parts) and not missed), parts=parts, not_passed=missed)


def _clipped(output: str) -> str:
    if len(output) <= _KEPT_CHARACTERS:
        return output
    half = _KEPT_CHARACTERS // 2
    return f"{output[:half]}\n[... {len(output) - 2 * half} characters ...]\n{output[-half:]}"
