"""Grades patches, and remembers what need not be run twice."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from appliance.errors import SandboxError
from appliance.grading.trying import Reference, grading_sandbox, make_reference, try_changes
from appliance.records import FileChange, Task, Verdict
from appliance.sandbox.patches import PatchError, changes_of
from appliance.sandbox.runtime import Once, Runtime, kernel_kills

_CACHED_VERDICTS, _CACHED_REFERENCES = 1024, 1024
_TRIES = 3
_RUNS_THAT_SETTLE_A_FAILURE = 3
_Result = TypeVar("_Result", Verdict, Reference)

Guard = Callable[[], AbstractContextManager[object]]
"""Raises `Interrupted` at the end of a block whose results the machine may have spoilt."""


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
        self._references: Once[Reference] = Once()
        self._referenced: dict[Task, None] = {}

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
        async def once() -> Verdict:
            async with grading_sandbox(self.runtime, task) as sandbox:
                return await try_changes(sandbox, task, changes, reference)

        reference = await self.reference(task)
        return await self._undisturbed(once)

    async def grade_patch(self, task: Task, patch: bytes) -> Verdict:
        reference = await self.reference(task)
        async with grading_sandbox(self.runtime, task) as sandbox:
            try:
                changes = await changes_of(sandbox, patch)
            except (PatchError, OSError) as error:
                return Verdict(0.0, ("patch_does_not_apply",), output=str(error))
            verdict = await try_changes(sandbox, task, changes, reference)
        return await self._confirmed(task, changes, verdict)

    async def reference(self, task: Task) -> Reference:
        self._referenced[task] = self._referenced.pop(task, None)
        if len(self._referenced) > _CACHED_REFERENCES:
            del self._referenced[oldest := next(iter(self._referenced))]
            self._references.forget(oldest)
        found = await self._references.get(task, lambda: self._undisturbed(lambda: make_reference(self.runtime, task)))
        if _by_chance(found.verdict):
            self._references.forget(task)
        return found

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
            if not _killed(result if isinstance(result, Verdict) else result.verdict):
                return result
        if kernel_kills() != before:
            raise SandboxError("The machine ran out of memory while the tests ran.", "Lower train.concurrency.")
        return result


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
