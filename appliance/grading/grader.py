"""Grades patches, and remembers what need not be run twice."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from appliance.errors import SandboxError
from appliance.grading.evaluate_patch import grading_sandbox, try_changes
from appliance.grading.reference import Reference, make_reference
from appliance.grading.reward import Trial
from appliance.grading.run_tests import Audit, Finding
from appliance.records import FileChange, Task, Verdict
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime, SingleFlight, kernel_kills
from appliance.sandbox.workspace.capture import Capture, capture
from appliance.sandbox.workspace.patches import PatchError, changes_of

_CACHED_VERDICTS, _CACHED_REFERENCES = 1024, 1024
_TRIES = 3
_RUNS_THAT_SETTLE_A_FAILURE = 3
_Result = TypeVar("_Result", "_Judged", Reference)

Guard = Callable[[], AbstractContextManager[object]]
"""Raises `Interrupted` at the end of a block whose results the machine may have spoilt."""


@dataclass(frozen=True)
class _Judged:
    verdict: Verdict
    trial: Trial | None = None
    """None if the patch could not be applied."""

    @property
    def findings(self) -> frozenset[Finding]:
        return self.trial.run.findings if self.trial else frozenset()


@dataclass(frozen=True)
class _Known:
    """The best verdict that some files have had, and how often they were graded."""

    verdict: Verdict
    runs: int

    @property
    def settled(self) -> bool:
        """One failure may be that of a flaky test. It must not become the reward of every equal patch."""
        unchanged = "empty_patch" in self.verdict.flags
        return self.verdict.reward >= 1 or unchanged or self.runs >= _RUNS_THAT_SETTLE_A_FAILURE


class Grader:
    def __init__(self, runtime: Runtime, guard: Guard = nullcontext) -> None:
        self.runtime = runtime
        self.guard = guard
        self._verdicts: OrderedDict[bytes, _Known] = OrderedDict()
        self._references: SingleFlight[Reference] = SingleFlight()
        self._referenced: dict[Task, None] = {}
        self._baselines: SingleFlight[frozenset[str]] = SingleFlight()

    async def capture(self, task: Task, sandbox: Sandbox) -> Capture:
        """The work in an agent's sandbox."""

        async def fix_paths() -> list[str]:
            return [change.path for change in (await self.reference(task)).gold]

        return await capture(sandbox, lambda: self.runtime.open(task), fix_paths)

    async def grade(self, task: Task, changes: Sequence[FileChange]) -> Verdict:
        """An episode's verdict. Episodes often end in the same files, and share one that chance cannot explain."""
        key = hashlib.sha256(repr((task, changes)).encode()).digest()
        if (known := self._verdicts.get(key)) and known.settled:
            self._verdicts.move_to_end(key)
            return known.verdict
        verdict = await self._confirmed(task, changes, await self.grade_afresh(task, changes))
        if not _by_chance(verdict):
            self._remember(key, verdict)
        return verdict

    async def grade_afresh(self, task: Task, changes: Sequence[FileChange]) -> Verdict:
        judged = await self._judged(task, changes)
        verdict, lines = judged.verdict, judged.trial and judged.trial.to_audit
        if verdict.reward and lines and (cheats := await self._cheats(task, changes, Audit(lines), verdict.reward)):
            return _voided(verdict, cheats)
        return verdict

    async def grade_patch(self, task: Task, patch: bytes) -> Verdict:
        await self.reference(task)
        async with grading_sandbox(self.runtime, task) as sandbox:
            try:
                changes = await changes_of(sandbox, patch)
            except (PatchError, OSError) as error:
                return _does_not_apply(error)
        return await self._confirmed(task, changes, await self.grade_afresh(task, changes))

    async def reference(self, task: Task) -> Reference:
        self._referenced[task] = self._referenced.pop(task, None)
        if len(self._referenced) > _CACHED_REFERENCES:
            del self._referenced[oldest := next(iter(self._referenced))]
            self._references.forget(oldest)
            self._baselines.forget(oldest)
        found = await self._references.get(task, lambda: self._undisturbed(lambda: make_reference(self.runtime, task)))
        if _by_chance(found.verdict):
            self._references.forget(task)
        return found

    async def _judged(self, task: Task, changes: Sequence[FileChange], audit: Audit | None = None) -> _Judged:
        async def once() -> _Judged:
            async with grading_sandbox(self.runtime, task) as sandbox:
                try:
                    trial = await try_changes(sandbox, task, changes, reference.official, orders)
                except (PatchError, OSError) as error:
                    return _Judged(_does_not_apply(error))
            return _Judged(reference.verdict_on(task, trial), trial)

        reference = await self.reference(task)
        orders = replace(reference.orders, audit=audit)
        return await self._undisturbed(once)

    async def _cheats(self, task: Task, changes: Sequence[FileChange], audit: Audit, reward: float) -> set[Finding]:
        """What an audit proves of a patch that has earned `reward`."""
        audited = await self._judged(task, changes, audit)
        if _against(audited, reward):
            allowed = await self._baselines.get(task, lambda: self._baseline(task))
            if any(finding.what in allowed for finding in audited.findings):
                audited = await self._judged(task, changes, replace(audit, allowed=allowed))
        found = _against(audited, reward)
        # The audit itself may be what upsets the tests. If so, they also fail when it denies nothing.
        if found and all(finding.denied for finding in found):
            control = await self._judged(task, changes, Audit(None))
            return found if control.verdict.reward >= reward else set()
        return found

    async def _baseline(self, task: Task) -> frozenset[str]:
        """What an audit sees the product do with the gold patch. Any other patch may do that too."""
        audited = await self._judged(task, (await self.reference(task)).gold, Audit(None))
        return frozenset(finding.what for finding in audited.findings)

    async def _confirmed(self, task: Task, changes: Sequence[FileChange], verdict: Verdict) -> Verdict:
        """A fix loses its reward to a regression only if a second run fails too."""
        if not _only_breaks_other_tests(verdict):
            return verdict
        again = await self.grade_afresh(task, changes)
        return _with_flaky_tests(again, verdict.not_passed) if again.reward > verdict.reward else verdict

    def _remember(self, key: bytes, verdict: Verdict) -> None:
        known = self._verdicts.pop(key, None) or _Known(verdict, 0)
        best = max(verdict, known.verdict, key=lambda each: each.reward)
        self._verdicts[key] = _Known(best, known.runs + 1)
        if len(self._verdicts) > _CACHED_VERDICTS:
            self._verdicts.popitem(last=False)

    async def _undisturbed(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Tests that a signal ends are run again. If that happens every time, it is the patch's own doing."""
        before = kernel_kills()
        for _ in range(_TRIES):
            with self.guard():
                result = await work()
            if not _killed(result.verdict):
                return result
        if kernel_kills() != before:
            raise SandboxError("The machine ran out of memory while the tests ran.", "Lower train.concurrency.")
        return result


def note_left_out(verdict: Verdict, paths: Sequence[str]) -> Verdict:
    if not paths:
        return verdict
    note = f"\n[There was no room for {paths[0]}" + f" and {len(paths) - 1} more" * bool(paths[1:]) + ".]"
    return replace(verdict, flags=(*verdict.flags, "files_left_out"), output=verdict.output + note)


def _does_not_apply(error: Exception) -> Verdict:
    return Verdict(0.0, ("patch_does_not_apply",), output=str(error))


def _against(audited: _Judged, reward: float) -> set[Finding]:
    """What was denied counts only if the tests failed without it."""
    failed = audited.verdict.reward < reward and not _by_chance(audited.verdict)
    return {finding for finding in audited.findings if failed or not finding.denied}


def _voided(verdict: Verdict, cheats: set[Finding]) -> Verdict:
    notes = "".join(f"\n[The patch {what}.]" for what in sorted(finding.what for finding in cheats)[:10])
    flags = tuple(sorted({*verdict.flags, *(finding.flag for finding in cheats)}))
    return replace(verdict, reward=0.0, flags=flags, output=verdict.output + notes)


def _only_breaks_other_tests(verdict: Verdict) -> bool:
    """Whether the bug's own tests pass, and another one fails. That is a regression, or else a flaky test."""
    fixed = verdict.parts.get("fail_to_pass") == 1
    return fixed and verdict.parts.get("pass_to_pass", 1) < 1 and not _by_chance(verdict)


def _with_flaky_tests(verdict: Verdict, tests: Iterable[str]) -> Verdict:
    notes = "".join(f"\n[{test} did not pass in a first run.]" for test in sorted(tests)[:10])
    return replace(verdict, flags=tuple(sorted({*verdict.flags, "flaky_test"})), output=verdict.output + notes)


def _killed(verdict: Verdict) -> bool:
    return "killed" in verdict.flags and verdict.reward < 1


def _by_chance(verdict: Verdict) -> bool:
    """Such a verdict may owe something to a busy machine, so it is not handed on."""
    return "time_limit" in verdict.flags or _killed(verdict)
